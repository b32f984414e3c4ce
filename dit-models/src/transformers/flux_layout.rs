//! Upstream's names for what FLUX.1 and FLUX.2 have in common.

use crate::checkpoint::Rule;

pub(super) const SHARED_RULES: &[Rule] = &[
    // Newer ComfyUI saves call every norm's tensor `weight`.
    Rule::Also("query_norm.weight", "query_norm.scale"),
    Rule::Also("key_norm.weight", "key_norm.scale"),
    Rule::Rename("^img_in", "^x_embedder"),
    Rule::Rename("^txt_in", "^context_embedder"),
    Rule::Rename("in_layer", "linear_1"),
    Rule::Rename("out_layer", "linear_2"),
    Rule::Split(
        "img_attn.qkv",
        &[("attn.to_q", 1), ("attn.to_k", 1), ("attn.to_v", 1)],
    ),
    Rule::Rename("img_attn.norm.query_norm.scale", "attn.norm_q.weight"),
    Rule::Rename("img_attn.norm.key_norm.scale", "attn.norm_k.weight"),
    Rule::Rename("img_attn.proj", "attn.to_out.0"),
    Rule::Split(
        "txt_attn.qkv",
        &[
            ("attn.add_q_proj", 1),
            ("attn.add_k_proj", 1),
            ("attn.add_v_proj", 1),
        ],
    ),
    Rule::Rename("txt_attn.norm.query_norm.scale", "attn.norm_added_q.weight"),
    Rule::Rename("txt_attn.norm.key_norm.scale", "attn.norm_added_k.weight"),
    Rule::Rename("txt_attn.proj", "attn.to_add_out"),
    Rule::Rename("^double_blocks", "^transformer_blocks"),
    Rule::Rename(
        "^single_blocks.#.norm.query_norm.scale",
        "^single_blocks.#.attn.norm_q.weight",
    ),
    Rule::Rename(
        "^single_blocks.#.norm.key_norm.scale",
        "^single_blocks.#.attn.norm_k.weight",
    ),
    Rule::SwapHalves("^final_layer.adaLN_modulation.1"),
    Rule::Rename("^final_layer.adaLN_modulation.1", "^norm_out.linear"),
    Rule::Rename("^final_layer.linear", "^proj_out"),
];

/// [`SHARED_RULES`] and then a model's `own`, which are `COUNT` together.
pub(super) const fn layout<const COUNT: usize>(own: &[Rule<'static>]) -> [Rule<'static>; COUNT] {
    let mut rules = [SHARED_RULES[0]; COUNT];
    let (first, rest) = rules.split_at_mut(SHARED_RULES.len());
    first.copy_from_slice(SHARED_RULES);
    rest.copy_from_slice(own);
    rules
}
