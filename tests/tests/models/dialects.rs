//! The ways in which published transformers differ from clean ones.

use dit_models::checkpoint::Checkpoint;
use ggml_kernels::DryRun;
use gguf_format::TensorType::{BF16, F16, F32, Q8_0};

use crate::edited::{Stored, assert_refused, model, renamed, run, warnings};
use crate::support::{FAMILIES, TRANSFORMERS, assert_close, transformer};

const PAD_TOKENS: [&str; 2] = ["x_pad_token", "cap_pad_token"];

#[test]
fn a_pad_token_may_have_any_single_row_shape_and_any_type() {
    let clean = model("z-image");
    for name in PAD_TOKENS {
        for (ty, shape) in [
            (F32, &[256][..]),
            (F16, &[1, 256]),
            (BF16, &[256]),
            (Q8_0, &[1, 256]),
        ] {
            let stored = clean.with(name, |token| {
                *token = Stored::new(name, shape, ty, &token.values())
            });
            let widened = stored.with(name, |token| {
                *token = Stored::new(name, &[1, 256], F32, &token.values())
            });
            assert!(
                run("z-image", &stored) == run("z-image", &widened),
                "{name} as {ty:?} {shape:?}"
            );
        }
    }
}

#[test]
fn a_pad_token_of_several_rows_is_refused() {
    let clean = model("z-image");
    for name in PAD_TOKENS {
        assert_refused(
            "z-image",
            &clean.with(name, |token| token.shape = vec![2, 128]),
            &[name, "[2, 128]"],
        );
        let doubled = clean.with(name, |token| {
            *token = Stored::new(name, &[2, 256], F32, &token.values().repeat(2))
        });
        assert_refused("z-image", &doubled, &[name, "[2, 256]"]);
    }
}

#[test]
fn z_image_loads_in_diffusers_names_with_qkv_split() {
    let clean = model("z-image");
    let mut other = renamed(
        &clean,
        &[
            ("^x_embedder", "all_x_embedder.2-1"),
            ("^final_layer", "all_final_layer.2-1"),
            ("attention.out", "attention.to_out.0"),
            ("q_norm", "norm_q"),
            ("k_norm", "norm_k"),
        ],
    );
    let split = |fused: &Stored| match fused.name.strip_suffix("qkv.weight") {
        None => vec![fused.clone()],
        Some(prefix) => (["q", "k", "v"]
            .iter()
            .zip(fused.bytes.chunks(fused.bytes.len() / 3)))
        .map(|(part, bytes)| (format!("{prefix}to_{part}.weight"), bytes.to_vec()))
        .map(|(name, bytes)| Stored {
            name,
            shape: vec![256, 256],
            ty: fused.ty,
            bytes,
        })
        .collect(),
    };
    other.tensors = other.tensors.iter().flat_map(split).collect();
    assert!(run("z-image", &other) == run("z-image", &clean));

    other.tensors.extend(
        clean
            .tensors
            .iter()
            .find(|tensor| tensor.name == "layers.1.attention.qkv.weight")
            .cloned(),
    );
    assert_refused(
        "z-image",
        &other,
        &["layers.1.attention.qkv.weight", "the same weight"],
    );
}

#[test]
fn krea_2_loads_in_diffusers_names() {
    let clean = model("krea-2");
    let other = renamed(
        &clean,
        &[
            ("^first", "img_in"),
            ("^tmlp.0", "time_embed.linear_1"),
            ("^tmlp.2", "time_embed.linear_2"),
            ("^tproj.1", "time_mod_proj"),
            ("^txtmlp.0.scale", "txt_in.norm.weight"),
            ("^txtmlp.1", "txt_in.linear_1"),
            ("^txtmlp.3", "txt_in.linear_2"),
            ("^txtfusion", "text_fusion"),
            ("^blocks", "transformer_blocks"),
            ("attn.wo", "attn.to_out.0"),
            ("attn.w", "attn.to_"),
            ("attn.gate", "attn.to_gate"),
            ("qknorm.qnorm", "norm_q"),
            ("qknorm.knorm", "norm_k"),
            ("prenorm", "norm1"),
            ("postnorm", "norm2"),
            (".mlp.", ".ff."),
            (".scale", ".weight"),
            ("mod.lin", "scale_shift_table"),
            ("modulation.lin", "scale_shift_table"),
            ("^last", "final_layer"),
        ],
    );
    let other = other.with_each(|tensor| {
        if tensor.name.ends_with("scale_shift_table") {
            tensor.shape = vec![tensor.shape.iter().product::<usize>() / 512, 512];
        }
    });
    assert!(run("krea-2", &other) == run("krea-2", &clean));
}

#[test]
fn krea_2_loads_with_lost_dimensions_and_with_a_reshaped_stem() {
    let clean = model("krea-2");
    let expected = run("krea-2", &clean);
    let flat = clean.with("txtfusion.projector.weight", |projector| {
        projector.shape = vec![3]
    });
    assert!(
        run(
            "krea-2",
            &flat.with("last.modulation.lin", |table| table.shape = vec![1024])
        ) == expected
    );

    let mut reshaped = clean.with("first.weight", |stem| stem.shape = vec![128, 256]);
    assert!(warnings("krea-2", &reshaped.open()).contains("first.weight"));
    assert!(run("krea-2", &reshaped) == expected);
    reshaped
        .metadata
        .insert("comfy.gguf.orig_shape.first.weight", vec![512, 64]);
    assert_eq!(warnings("krea-2", &reshaped.open()), "");
    assert!(run("krea-2", &reshaped) == expected);
    reshaped
        .metadata
        .insert("comfy.gguf.orig_shape.first.weight", vec![512, 32]);
    assert_refused(
        "krea-2",
        &reshaped,
        &["first.weight", "[512, 32]", "[128, 256]"],
    );
}

#[test]
fn quantized_blocks_may_straddle_the_native_rows() {
    // Q4_K blocks hold 256 values, and the stem's rows 64.
    let mut straddling = model("krea-2").with("first.weight", |stem| {
        *stem = Stored::new(
            "first.weight",
            &[128, 256],
            gguf_format::TensorType::Q4_K,
            &stem.values(),
        );
    });
    let dense = straddling.with("first.weight", |stem| {
        *stem = Stored::new("first.weight", &[512, 64], F32, &stem.values())
    });
    straddling
        .metadata
        .insert("comfy.gguf.orig_shape.first.weight", vec![512, 64]);
    assert_close(
        "first.weight",
        &run("krea-2", &straddling),
        &run("krea-2", &dense),
        1e-5,
    );
}

#[test]
fn known_spares_are_passed_over_and_other_tensors_are_refused() {
    for (family, spares) in [
        ("z-image", &["norm_final.weight"][..]),
        ("krea-2", &["last.up.weight", "last.down.weight"]),
    ] {
        let file = spares
            .iter()
            .fold(model(family), |file, spare| file.plus(spare));
        assert_eq!(warnings(family, &file.open()), "");
    }
    for family in TRANSFORMERS {
        let file = model(family).plus("layers.0.lora_A.weight");
        assert_refused(family, &file, &["layers.0.lora_A.weight"]);
        assert!(
            warnings(family, &file.open().ignoring_unknown_tensors(true))
                .contains("layers.0.lora_A.weight")
        );
    }
}

#[test]
fn missing_tensors_are_listed_together_as_the_file_spells_them() {
    for (family, missing) in [
        (
            "ernie-image",
            [
                "x_embedder.proj.weight",
                "time_embedding.linear_1.bias",
                "layers.1.mlp.up_proj.weight",
            ],
        ),
        (
            "z-image",
            [
                "x_embedder.weight",
                "t_embedder.mlp.0.bias",
                "layers.1.attention.qkv.weight",
            ],
        ),
        (
            "krea-2",
            ["first.weight", "tmlp.0.bias", "blocks.1.attn.wq.weight"],
        ),
        (
            "flux-1",
            [
                "final_layer.linear.bias",
                "double_blocks.1.txt_attn.qkv.weight",
                "single_blocks.1.linear1.bias",
            ],
        ),
        (
            "ideogram-4",
            [
                "input_proj.weight",
                "layers.1.attention.qkv.weight",
                "layers.1.attention.o.weight",
            ],
        ),
        (
            "wan",
            [
                "head.modulation",
                "blocks.1.cross_attn.o.weight",
                "blocks.1.norm3.bias",
            ],
        ),
    ] {
        assert_refused(family, &model(family).without(&missing), &missing);
    }
}

#[test]
fn a_damaged_tensor_is_named_even_if_it_gives_the_geometry() {
    for family in TRANSFORMERS {
        let clean = model(family);
        let in_a_first_block = |tensor: &&Stored| {
            ["layers.0.", "blocks.0.", "double_blocks.0."]
                .iter()
                .any(|block| tensor.name.starts_with(block))
        };
        let shapes = |edit: &dyn Fn(&Stored) -> Option<Vec<usize>>| {
            let tensors = clean
                .tensors
                .iter()
                .filter_map(|t| Some((t.name.clone(), edit(t)?, ggml_kernels::Format::F32)));
            Checkpoint::from_shapes("damaged.gguf", tensors)
        };
        for Stored { name, shape, .. } in clean.tensors.iter().filter(in_a_first_block) {
            let longer: Vec<usize> = [&[shape[0] + 32], &shape[1..]].concat();
            for damage in [None, Some(longer), Some(vec![0])] {
                let file = shapes(&|tensor| {
                    if tensor.name == *name {
                        damage.clone()
                    } else {
                        Some(tensor.shape.clone())
                    }
                });
                let message = transformer(family, &file, &DryRun::cpu())
                    .err()
                    .expect("it loaded")
                    .to_string();
                assert!(message.contains(name), "{name} as {damage:?}: {message}");
            }
        }
    }
}

#[test]
fn norms_and_biases_may_have_any_type() {
    for (family, ty) in FAMILIES.into_iter().zip([Q8_0, BF16, F16]) {
        let stored = model(family).with_each(|tensor| {
            if tensor.shape.len() == 1 {
                tensor.convert(ty);
            }
        });
        assert_close(
            family,
            &run(family, &stored),
            &run(family, &stored.with_each(|tensor| tensor.convert(F32))),
            1e-5,
        );
    }
}

#[test]
fn ernie_needs_no_text_projection_if_the_widths_agree() {
    let file = model("ernie-image").without(&["text_proj"]).open();
    assert_eq!(
        transformer("ernie-image", &file, &DryRun::cpu())
            .unwrap()
            .model
            .text_width(),
        512
    );
}
