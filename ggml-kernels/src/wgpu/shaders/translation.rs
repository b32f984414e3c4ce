//! Every shader is valid, fits the limits that an adapter is asked for, and translates to Metal and to HLSL.

use std::collections::BTreeSet;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::catalog::{self, Ending};
use super::preprocess::preprocess;
use super::shader::Shader;
use super::sources::SOURCES;
use crate::gpu::layout::DEVICE_FORMATS;
use crate::wgpu::plan::card::{self, Card, SubgroupSizes};
use crate::wgpu::plan::settings::{Operand, Settings, Tile};
use crate::{Activation, Format};

/// Those that are the same for every format, with each tile and each activation at least once.
fn general_shaders(settings: &Settings) -> Vec<Shader> {
    use Activation::{Gelu, GeluTanh, Identity, QuickGelu, Sigmoid, Silu, Tanh};

    let activations = [Identity, Silu, Gelu, GeluTanh, QuickGelu, Sigmoid, Tanh];
    let gated = Ending {
        activation: Silu,
        gated: true,
    };
    let mut shaders = Vec::from(activations.map(catalog::map));
    shaders.extend(catalog::group_norm(settings, Silu));
    shaders.extend([
        catalog::absmax(settings),
        catalog::kronecker(),
        catalog::tally(),
        catalog::norm(settings, 4096, Identity),
        catalog::rope(),
        catalog::decode(settings, Format::I8, 256),
        catalog::copy_codes(),
        catalog::round(settings, Operand::Int8, 256, 64, Identity),
        catalog::finish(Ending::default()),
        catalog::finish(gated),
        catalog::attention(settings, 64, false),
        catalog::attention(settings, 512, false),
        catalog::conv(settings, Operand::F32, Tile::NARROW),
        catalog::gemm(settings, Operand::Int8, Tile::SHORT, gated),
    ]);
    let mut unaligned = catalog::map(Identity);
    unaligned.unaligned = vec!["x", "out"];
    shaders.push(unaligned);
    shaders
}

fn cooperative_shaders(settings: &Settings) -> Vec<Shader> {
    let mut shaders = tiles(settings, Operand::F16);
    shaders.extend([
        catalog::round(settings, Operand::F16, 4096, 256, Activation::Identity),
        catalog::round_packed(settings, Operand::F16, Format::Q4_K),
        catalog::conv(settings, Operand::F16, settings.large_tile(Operand::F16)),
        catalog::attention(settings, 64, true),
        catalog::attention(settings, 128, true),
    ]);
    shaders
}

fn tiles(settings: &Settings, operand: Operand) -> Vec<Shader> {
    let gemm = |(index, &tile): (usize, _)| {
        let ending = Ending {
            gated: index % 2 == 1,
            ..Ending::default()
        };
        catalog::gemm(settings, operand, tile, ending)
    };
    operand.tiles().iter().enumerate().map(gemm).collect()
}

fn settings(fragment_side: usize, subgroup: usize) -> Settings {
    Settings::new(Card {
        fragment_side: Some(fragment_side),
        subgroups: Some(SubgroupSizes {
            least: subgroup,
            largest: subgroup,
        }),
        ..Card::typical()
    })
}

fn validated(shader: &Shader) -> (naga::Module, naga::valid::ModuleInfo) {
    let program = preprocess(shader);
    let wgsl = &program.wgsl;
    let module = naga::front::wgsl::parse_str(wgsl);
    let module = module.unwrap_or_else(|error| panic!("{shader}: {}", error.emit_to_string(wgsl)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{shader}: {}", error.emit_to_string(wgsl)));

    let shared = module
        .global_variables
        .iter()
        .filter(|(_, it)| it.space == naga::AddressSpace::WorkGroup);
    let bytes = shared.map(|(_, it)| {
        module.types[it.ty]
            .inner
            .size(module.to_ctx())
            .next_multiple_of(16)
    });
    assert!(bytes.sum::<u32>() <= card::WORKGROUP_BYTES, "{shader:?}");
    let most_threads = match shader.source.ends_with("cooperative") {
        true => card::COOPERATIVE_THREADS,
        false => card::THREADS,
    };
    assert!(
        module.entry_points[0].workgroup_size[0] <= most_threads,
        "{shader:?}"
    );
    assert!(program.buffers.len() as u32 <= card::BUFFERS, "{shader:?}");
    (module, info)
}

fn to_metal(shader: &Shader, module: &naga::Module, info: &naga::valid::ModuleInfo) {
    let options = msl::Options {
        lang_version: (2, 3),
        fake_missing_bindings: true,
        ..msl::Options::default()
    };
    let (text, translated) =
        msl::write_string(module, info, &options, &msl::PipelineOptions::default())
            .unwrap_or_else(|error| panic!("{shader}: {error}"));
    assert!(
        translated.entry_point_names[0].is_ok() && text.contains("kernel void"),
        "{shader}"
    );
}

fn to_hlsl(shader: &Shader, module: &naga::Module, info: &naga::valid::ModuleInfo) {
    let options = hlsl::Options {
        // Windows' own compiler has only the older one, and wgpu then offers no subgroups.
        shader_model: match shader.flags.contains(&"SUBGROUPS") {
            true => hlsl::ShaderModel::V6_4,
            false => hlsl::ShaderModel::V5_1,
        },
        fake_missing_bindings: true,
        ..hlsl::Options::default()
    };
    let mut text = String::new();
    let translated = hlsl::Writer::new(&mut text, &options, &hlsl::PipelineOptions::default())
        .write(module, info, None)
        .unwrap_or_else(|error| panic!("{shader}: {error}"));
    assert!(
        translated.entry_point_names[0].is_ok() && text.contains("[numthreads("),
        "{shader}"
    );
}

#[test]
fn every_shader_translates_to_metal_and_hlsl() {
    let with_subgroups = settings(8, 32).with("matmul=f32,fast=int8").unwrap();
    let without = with_subgroups.with("subgroups=0,queries=2").unwrap();
    let mut shaders = general_shaders(&with_subgroups);
    shaders.extend(general_shaders(&without));
    shaders.extend(tiles(&without, Operand::F32));
    shaders.extend(tiles(&without, Operand::Int8));
    for format in DEVICE_FORMATS
        .map(|(format, _)| format)
        .into_iter()
        .chain([Format::I8, Format::U4])
    {
        shaders.extend(catalog::of_format(&with_subgroups, format));
    }
    for shader in &shaders {
        let (module, info) = validated(shader);
        to_metal(shader, &module, &info);
        to_hlsl(shader, &module, &info);
    }

    // DirectX 12 has no cooperative matrices.
    let on_apple = cooperative_shaders(&settings(8, 32));
    for shader in &on_apple {
        let (module, info) = validated(shader);
        to_metal(shader, &module, &info);
    }

    let tested: BTreeSet<_> = shaders
        .iter()
        .chain(&on_apple)
        .map(|shader| shader.source)
        .collect();
    let kernels = SOURCES.iter().filter(|(_, text)| text.contains("@compute"));
    assert_eq!(tested, kernels.map(|(name, _)| *name).collect());
}

#[test]
fn the_cooperative_shaders_of_nvidia_and_amd_are_valid() {
    for subgroup in [32, 64] {
        for shader in cooperative_shaders(&settings(16, subgroup)) {
            validated(&shader);
        }
    }
}
