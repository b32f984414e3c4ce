//! The models against the published key lists, at full size, on the dry-run backend.

use dit_models::Grid;
use dit_models::autoencoders::{Autoencoder, Direction, KlAutoencoder, WanAutoencoder};
use dit_models::checkpoint::Checkpoint;
use dit_models::transformers::{Conditioning, Control, Prompt, Transformer, ZImage};
use ggml_kernels::{Backend, DryRun, Element};

use crate::key_lists::KeyList;
use crate::support::{transformer, with_pooled};

pub fn header(name: &str) -> Checkpoint {
    let text = std::fs::read_to_string(format!(
        "{}/../model-probe/tests/headers/{name}.txt",
        env!("CARGO_MANIFEST_DIR")
    ));
    Checkpoint::from_shapes(
        name,
        KeyList::parse(text.unwrap().split_once('\n').unwrap().1).0,
    )
}

/// One step with CFG.
fn step(b: &DryRun, model: &dyn Transformer<DryRun>, grid: Grid, is_controlled: bool) {
    let text = b
        .zeros(100, model.text_width(), Element::Activation)
        .unwrap();
    let latent = b
        .zeros(grid.tokens(), model.channels(), Element::F32)
        .unwrap();
    let pooled = b.zeros(1, 768, Element::F32).unwrap();
    let prompts = [text.view(), text.slice_rows(..1)];
    let mut conditioning = with_pooled(
        Conditioning::new(grid, prompts.map(Prompt::new).into()),
        &pooled,
    );
    let extra = b.zeros(grid.tokens(), model.extra_channels(), Element::F32);
    let extra = extra.unwrap();
    conditioning.extra_channels = Some(extra.view());
    conditioning.control = is_controlled.then(|| Control::new(&latent, 0.75));
    let velocity = model
        .prepare(b, &conditioning)
        .unwrap()
        .velocity(latent.view(), 1.0)
        .unwrap();
    assert_eq!(
        (velocity.rows(), velocity.cols()),
        (2 * grid.tokens(), model.channels())
    );
}

#[test]
fn every_transformer_binds_and_runs() {
    for (family, name, text_width) in [
        ("ernie-image", "ernie-image.diffusers", 3072),
        ("ernie-image", "ernie-image-Q4_K_M.reconstructed", 3072),
        ("z-image", "z-image.diffusers", 2560),
        ("z-image", "z-image.original", 2560),
        ("z-image", "z-image-Q4_K_M.reconstructed", 2560),
        ("krea-2", "krea-2.diffusers", 12 * 2560),
        ("krea-2", "krea-2.original", 12 * 2560),
        ("flux-1", "flux1-dev.diffusers", 4096),
        ("flux-1", "flux1-dev.original", 4096),
        ("flux-2", "flux2-klein-4b.diffusers", 3 * 2560),
        ("flux-2", "flux2-klein-4b.original", 3 * 2560),
        ("flux-2", "flux2-klein-9b.diffusers", 3 * 4096),
        ("flux-2", "flux2-klein-9b.original", 3 * 4096),
        ("flux-3", "flux3-klein.diffusers", 8 * 2560),
        ("flux-3", "flux3-klein.original", 8 * 2560),
        ("flux-3", "flux3-klein-base.diffusers", 8 * 2560),
        ("flux-3", "flux3-klein-base.original", 8 * 2560),
        ("ideogram-4", "ideogram-4.diffusers", 13 * 4096),
        ("ideogram-4", "ideogram-4.original", 13 * 4096),
        ("qwen-image-2.1", "qwen-image-2.1.diffusers", 4096),
        ("qwen-image-2.1", "qwen-image-2.1.original", 4096),
        ("wan", "wan-t2v-1.3b.diffusers", 4096),
        ("wan", "wan-t2v-14b.diffusers", 4096),
        ("wan", "wan-i2v-a14b.diffusers", 4096),
        ("wan", "wan-i2v-a14b.original", 4096),
        ("wan", "wan-i2v-a14b-Q4_K_M.reconstructed", 4096),
        ("wan", "wan-ti2v-5b.diffusers", 4096),
        ("wan", "wan-ti2v-5b.original", 4096),
        ("wan", "wan-ti2v-5b-Q4_K_M.reconstructed", 4096),
        ("wan", "wan-ti2v-5b-Q8_0.reconstructed", 4096),
    ] {
        let b = DryRun::cpu();
        let bound = transformer(family, &header(name), &b).unwrap();
        assert_eq!(
            (bound.model.text_width(), bound.warnings.len()),
            (text_width, 0),
            "{name}"
        );
        step(&b, &*bound.model, Grid::image(64, 64), false);
    }
}

#[test]
fn no_tensor_of_a_video_at_720p_passes_the_usual_largest_buffer() {
    let b = DryRun::wgpu();
    let bound = transformer("wan", &header("wan-i2v-a14b-Q4_K_M.reconstructed"), &b).unwrap();
    // 81 frames of 1280 × 720.
    let grid = Grid {
        frames: 21,
        height: 45,
        width: 80,
    };
    step(&b, &*bound.model, grid, false);
    let largest = b.memory().largest;
    assert!(largest < 1 << 31, "{largest}");
}

#[test]
fn resident_weights_are_the_file_and_at_most_a_page_for_each_matrix() {
    const DRIVER_PAGE: u64 = 2 << 20;
    for (family, name) in [
        ("ernie-image", "ernie-image"),
        ("z-image", "z-image"),
        ("wan", "wan-ti2v-5b"),
    ] {
        for ty in ["Q4_K_M", "Q8_0"] {
            let file = header(&format!("{name}-{ty}.reconstructed"));
            let b = DryRun::cuda();
            let bound = transformer(family, &file, &b).unwrap();
            let pages = bound.matrices.len() as u64 * DRIVER_PAGE;
            let allowed = file.file_len() * 99 / 100..=file.file_len() + pages;
            let in_use = b.memory().in_use;
            assert!(allowed.contains(&in_use), "{family} {ty}: {in_use}");
        }
    }
}

#[test]
fn every_controlnet_binds_and_runs_at_768_by_1344() {
    for name in ["1.0.diffusers", "2.1.diffusers", "2.1-lite.real"] {
        let base = header("z-image-Q4_K_M.reconstructed");
        let b = DryRun::cuda();
        let bound =
            ZImage::bind_with_controlnet(&base, &header(&format!("z-image-controlnet-{name}")), &b)
                .unwrap();
        assert!(bound.warnings.is_empty());
        step(&b, &bound.model, Grid::image(84, 48), true);
    }
}

#[test]
fn every_autoencoder_binds_both_halves() {
    let b = DryRun::cuda();
    for half in [Direction::Decode, Direction::Encode] {
        for (name, channels, statistics) in [
            ("vae-flux1.diffusers", 16, 16),
            ("vae-flux1.original", 16, 16),
            ("vae-flux2.diffusers", 32, 128),
            ("vae-flux2.original", 32, 128),
            ("flux2-vae.real", 32, 128),
        ] {
            let vae = KlAutoencoder::bind(&header(name), &b, half).unwrap().model;
            assert_eq!(
                (vae.latent_channels(), vae.statistics().std.len()),
                (channels, statistics),
                "{name}"
            );
        }
        for name in ["vae-qwen-image.diffusers", "vae-qwen-image.original"] {
            assert_eq!(
                WanAutoencoder::bind(&header(name), &b, half)
                    .unwrap()
                    .model
                    .latent_channels(),
                16
            );
            WanAutoencoder::bind_video_decoder(&header(name), &b).unwrap();
        }
        for name in [
            "vae-qwen-image-2.1.diffusers",
            "vae-qwen-image-2.1.original",
        ] {
            let vae = WanAutoencoder::bind(&header(name), &b, half).unwrap().model;
            assert_eq!(vae.latent_channels(), 64);
            assert_eq!(vae.pixel_channels(), 4);
            assert_eq!(vae.downsampling(), 16);
        }
    }
}

#[test]
fn a_flux_2_vae_without_its_batch_norm_is_not_taken_for_flux_1() {
    let whole = header("vae-flux2.diffusers");
    let tensors = whole
        .tensors()
        .filter(|tensor| !tensor.name().starts_with("bn."));
    let file = Checkpoint::from_shapes(
        "vae",
        tensors.map(|t| (t.name(), t.shape().into(), t.format().unwrap())),
    );
    let bound = KlAutoencoder::bind(
        &file.ignoring_unknown_tensors(true),
        &DryRun::cpu(),
        Direction::Decode,
    );
    let message = bound.err().expect("it loaded").to_string();
    assert!(
        message.contains("2 missing tensors: bn.running_var, bn.running_mean"),
        "{message}"
    );
}
