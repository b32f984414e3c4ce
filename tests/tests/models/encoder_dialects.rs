//! The ways in which published text encoders differ from clean ones.

use dit_models::checkpoint::Checkpoint;
use ggml_kernels::{Cpu, DryRun};
use gguf_format::Metadata;
use gguf_format::TensorType::F32;

use crate::edited::{Edited, Stored, assert_refused, encoder, model, renamed};
use crate::support::{hidden_states, relative_error, text_encoder};

fn encode(family: &str, file: &Checkpoint) -> Vec<f32> {
    hidden_states(family, file, &Cpu::new().unwrap())
}

/// The encoder as transformers saves it, below `prefix`, with no metadata.
fn in_transformers_names(file: &Edited, prefix: &str) -> Edited {
    let mut file = renamed(
        file,
        &[
            ("^token_embd", "^embed_tokens"),
            ("^output_norm", "^norm"),
            ("^blk", "^layers"),
            ("attn_norm", "input_layernorm"),
            ("ffn_norm", "post_attention_layernorm"),
            ("attn_output.", "attn_o."),
            ("ffn_", "mlp."),
            (".attn_", ".self_attn."),
            ("^", &format!("{prefix}.")),
        ],
    );
    file.metadata = Metadata::new();
    file.with_each(|tensor| {
        if tensor.shape.len() == 2 && !tensor.name.contains("embed_tokens") {
            tensor.name = tensor.name.replace(".weight", "_proj.weight");
        }
    })
}

#[test]
fn a_text_tower_loads_from_below_any_wrapper_and_beside_vision_weights() {
    for (family, prefix, beside) in [
        ("z-image", "model", "lm_head.weight"),
        (
            "krea-2",
            "model.language_model",
            "model.visual.pos_embed.weight",
        ),
        ("krea-2", "model", "model.visual.pos_embed.weight"),
        ("krea-2", "language_model", "visual.pos_embed.weight"),
    ] {
        let clean = encoder(family);
        let wrapped = in_transformers_names(&clean, prefix).plus(beside);
        assert!(
            encode(family, &wrapped.open()) == encode(family, &clean.open()),
            "{family} below {prefix}"
        );
    }
}

#[test]
fn ministral_has_its_q_and_k_rows_permuted_in_llama_cpp_files_alone() {
    let clean = encoder("ernie-image");
    let expected = encode("ernie-image", &clean.open());
    let saved = |file: &Edited| {
        in_transformers_names(file, "language_model.model").plus("vision_tower.ln_pre.weight")
    };
    assert!(relative_error(&encode("ernie-image", &saved(&clean).open()), &expected) > 0.05);

    let unpermuted = clean.with_each(|tensor| {
        if tensor.name.ends_with("attn_q.weight") || tensor.name.ends_with("attn_k.weight") {
            let rows: Vec<_> = tensor
                .bytes
                .chunks(tensor.bytes.len() / tensor.shape[0])
                .collect();
            let source = |row: usize| rows[row / 128 * 128 + row % 64 * 2 + row % 128 / 64];
            tensor.bytes = (0..rows.len()).flat_map(source).copied().collect();
        }
    });
    assert!(encode("ernie-image", &saved(&unpermuted).open()) == expected);
}

#[test]
fn an_encoder_takes_its_constants_from_its_metadata_and_reads_no_unused_layer() {
    let mut file = encoder("z-image");
    let expected = encode("z-image", &file.open());
    let unused = |name: &str| name.starts_with("blk.2.") || name.starts_with("output_norm");
    let spoiled = file.with_each(|tensor| {
        tensor
            .bytes
            .iter_mut()
            .filter(|_| unused(&tensor.name))
            .for_each(|byte| *byte = 0xff)
    });
    assert!(encode("z-image", &spoiled.plus("output.weight").open()) == expected);

    file.metadata.insert("qwen3.rope.freq_base", 5e6f32);
    assert!(relative_error(&encode("z-image", &file.open()), &expected) > 1e-3);
    file.metadata.insert("qwen3.rope.freq_base", f32::NAN);
    let message = text_encoder("z-image", &file.open(), &DryRun::cpu())
        .err()
        .unwrap()
        .to_string();
    assert!(message.contains("rope_theta"), "{message}");
}

#[test]
fn a_head_or_a_projector_of_an_impossible_size_is_refused() {
    let mut file = encoder("ernie-image");
    for size in [1u32, 1 << 20] {
        file.metadata.insert("mistral3.attention.key_length", size);
        let message = text_encoder("ernie-image", &file.open(), &DryRun::cpu())
            .err()
            .expect("it loaded")
            .to_string();
        assert!(
            message.contains(&format!("heads have {size} channels")),
            "{message}"
        );
    }
    let narrow = model("ideogram-4").with_each(|tensor| {
        if tensor.name.contains("attention.norm_") {
            *tensor = Stored::new(&tensor.name, &[1], F32, &[1.0]);
        }
    });
    assert_refused("ideogram-4", &narrow, &["heads have 1 channels"]);

    let name = "txtfusion.projector.weight";
    let deep = model("krea-2").with(name, |projector| {
        *projector = Stored::new(name, &[1, 2048], F32, &[0.0; 2048])
    });
    assert_refused("krea-2", &deep, &["fuses 2048 layers"]);
}
