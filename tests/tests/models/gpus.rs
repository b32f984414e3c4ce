//! Each GPU backend against the CPU and against diffusers, wherever there is a GPU or a stand-in for one.

use ggdit::Device;
use ggml_kernels::{AnyBackend, Backend, Cpu, Precision};
use gguf_format::TensorType::Q8_0;

use crate::edited::{Edited, Stored};
use crate::support::{
    FAMILIES, Fixture, TRANSFORMERS, assert_close, hidden_states, open, velocity,
};
use crate::{adapters, autoencoders, controlnet, editing, frames, lora, outliers, pictures};

/// Makes each `fn test(AnyBackend, Device)` into one `#[test]` for each GPU backend.
macro_rules! on_every_gpu {
    ($($test:ident),+ $(,)?) => {
        mod cuda {
            $(#[test]
            fn $test() {
                if let Some(gpu) = xtask::fixtures::gpu() {
                    super::$test(gpu.into(), ggdit::Device::Cuda(0));
                }
            })+
        }

        mod wgpu {
            $(#[test]
            fn $test() {
                if let Some(gpu) = xtask::fixtures::adapter() {
                    super::$test(gpu.into(), ggdit::Device::Wgpu(0));
                }
            })+
        }
    };
}

on_every_gpu!(
    text_encoders_match_the_cpu,
    transformers_match_the_cpu_in_both_precisions,
    the_demo_survives_outlier_channels,
    autoencoders_match_diffusers,
    pictures_match_diffusers,
    videos_from_pictures_match_diffusers,
    loras_match_the_dense_merge_in_both_precisions_and_when_streamed,
    every_kind_of_adapter_matches_the_dense_merge_in_both_precisions_and_in_a_tight_plan,
    inpainting_and_the_samplers_that_keep_or_draw_latents_match_diffusers,
    z_image_survives_activations_beyond_f16,
);

/// On CUDA, every activation is rounded to BF16, by up to 2⁻⁸, some dozens of times.
const BF16_ERROR: f64 = 0.03;
/// The same, with each block's matmuls in 8 bits.
const FAST_ERROR: f64 = 0.06;

fn text_encoders_match_the_cpu(gpu: AnyBackend, _: Device) {
    let cpu = Cpu::new().unwrap();
    for family in FAMILIES {
        let fixture = Fixture::new(family);
        let encoder = open(&fixture.files.text_encoders[0]);
        let expected = hidden_states(family, &encoder, &cpu);
        assert_close(
            family,
            &hidden_states(family, &encoder, &gpu),
            &expected,
            BF16_ERROR,
        );
    }
}

fn transformers_match_the_cpu_in_both_precisions(gpu: AnyBackend, _: Device) {
    let cpu = Cpu::new().unwrap();
    for family in TRANSFORMERS {
        let fixture = Fixture::new(family);
        let model = open(&fixture.files.transformer);
        let expected = velocity(family, &model, &cpu);
        assert_close(
            family,
            &velocity(family, &model, &gpu),
            &expected,
            BF16_ERROR,
        );
        assert_close(
            family,
            &velocity(family, &model, &gpu.with_precision(Precision::Fast)),
            &expected,
            FAST_ERROR,
        );
    }
}

fn the_demo_survives_outlier_channels(gpu: AnyBackend, _: Device) {
    outliers::check(&gpu, &outliers::CASES[..1]);
}

fn autoencoders_match_diffusers(gpu: AnyBackend, _: Device) {
    autoencoders::check_all(&gpu, BF16_ERROR);
}

fn pictures_match_diffusers(_: AnyBackend, device: Device) {
    pictures::check_all(device, Precision::Exact, 42.0);
    controlnet::check_all(device, 42.0);
}

fn videos_from_pictures_match_diffusers(_: AnyBackend, device: Device) {
    let is_wanted = |name: &str| ["first-and-last", "5b"].contains(&name);
    frames::check(device, is_wanted, 42.0);
}

fn loras_match_the_dense_merge_in_both_precisions_and_when_streamed(gpu: AnyBackend, _: Device) {
    let fast = gpu.with_precision(Precision::Fast);
    let streamed = gpu.with_streaming(1.0);
    lora::check_steps(
        &["krea-2"],
        &[
            (gpu, BF16_ERROR),
            (fast, FAST_ERROR),
            (streamed, BF16_ERROR),
        ],
    );
}

fn every_kind_of_adapter_matches_the_dense_merge_in_both_precisions_and_in_a_tight_plan(
    _: AnyBackend,
    device: Device,
) {
    adapters::check_plans("wan", device, Precision::Exact, 42.0);
    adapters::check_plans("z-image", device, Precision::Fast, 38.0);
}

fn inpainting_and_the_samplers_that_keep_or_draw_latents_match_diffusers(
    _: AnyBackend,
    device: Device,
) {
    editing::check(
        device,
        |name| ["ernie-image-inpaint", "dpmpp-2m", "euler-ancestral"].contains(&name),
        42.0,
    );
}

/// In trained Z-Images the MLP's hidden layer and the attention's output pass F16's 65504. A norm
/// follows each branch, so making them that large here must leave the velocity as it was.
fn z_image_survives_activations_beyond_f16(backend: AnyBackend, device: Device) {
    let cpu = Cpu::new().unwrap();
    let clean = Edited::read(&Fixture::of_type("z-image", Q8_0).files.transformer);
    let loud = clean.with_each(|tensor| {
        let first_scaled = match &tensor.name {
            name if name.starts_with("layers.") && name.ends_with("w3.weight") => 0,
            name if name.starts_with("layers.") && name.ends_with("qkv.weight") => {
                2 * tensor.shape[1].pow(2)
            }
            _ => return,
        };
        let mut values = tensor.values();
        values[first_scaled..]
            .iter_mut()
            .for_each(|value| *value *= 65_536.0);
        *tensor = Stored::new(&tensor.name, &tensor.shape, tensor.ty, &values);
    });
    let expected = velocity("z-image", &clean.open(), &cpu);
    let loud = loud.open();
    // On the CPU, the norms' epsilon is all that differs.
    let exact_error = if device == Device::Cpu {
        1e-3
    } else {
        BF16_ERROR
    };
    assert_close(
        "exact",
        &velocity("z-image", &loud, &backend),
        &expected,
        exact_error,
    );
    let fast = backend.with_precision(Precision::Fast);
    assert_close(
        "fast",
        &velocity("z-image", &loud, &fast),
        &expected,
        FAST_ERROR,
    );
}

#[test]
fn z_image_survives_activations_beyond_f16_on_the_cpu() {
    z_image_survives_activations_beyond_f16(Cpu::new().unwrap().into(), Device::Cpu);
}
