//! Codes whose scales, codebook or rotation lie apart: INT8, nvfp4, mxfp8 and NF4.

use std::sync::Arc;

use ggml_kernels::{
    Activation, Backend, BlockScales, Codebook, DryRun, Element, Format, Linear, NestedScales,
    Norm, Packed, Precision, Role,
};

use crate::adapters::chain;
use crate::grid::{Grid, Random};
use crate::linear::{check_matmul, check_matmul_as, gated};
use crate::subject::Subject;

on_every_backend!(
    decoding_gives_the_hosts_bits,
    every_packing_multiplies,
    stacks_mix_packings_and_choose_rows,
    convrot_codes_are_multiplied_as_stored,
    extreme_codes_do_not_saturate,
    convrot_with_everything_fused,
    adapters_apply_on_top,
);

fn bytes(random: &mut Random, len: usize, first: u8, count: u64) -> Vec<u8> {
    let byte = |_| first + ((random.bits() >> 24) % count) as u8;
    (0..len).map(byte).collect()
}

/// From `unit` to twice that.
fn factors(random: &mut Random, len: usize, unit: f32) -> Vec<f32> {
    let sixteenths = bytes(random, len, 16, 16).into_iter();
    sixteenths.map(|it| unit * f32::from(it) / 16.0).collect()
}

fn codes(random: &mut Random, format: Format, rows: usize, cols: usize) -> Packed {
    let len = format.bytes_for(rows * cols).unwrap();
    Packed::new(format, rows, cols, bytes(random, len, 0, 256)).unwrap()
}

fn int8(random: &mut Random, rows: usize, cols: usize) -> Packed {
    let scales = factors(random, rows, (cols as f32).sqrt().recip() / 128.0);
    let codes = codes(random, Format::I8, rows, cols);
    codes.with_scales(scales, 1, cols).unwrap()
}

fn convrot(random: &mut Random, rows: usize, cols: usize, group: usize) -> Packed {
    int8(random, rows, cols).with_convrot(group).unwrap()
}

fn four_bits(random: &mut Random, size: [usize; 2], book: Codebook, scales: BlockScales) -> Packed {
    let codes = codes(random, Format::U4, size[0], size[1]);
    let levels = codes.with_codebook(book).unwrap();
    levels.with_block_scales(scales).unwrap()
}

/// In ComfyUI's order, or else in ModelOpt's. Of at most 256 rows.
fn nvfp4(random: &mut Random, rows: usize, cols: usize, is_comfy: bool) -> Packed {
    let stored = bytes(random, 256 * (cols / 16 + 3), 0x30, 16);
    let scales = BlockScales::fp8(16, 0.013).stored_in(Arc::new(stored), 0);
    let codebook = Codebook {
        levels: Codebook::E2M1,
        high_first: is_comfy,
    };
    let scales = if is_comfy { scales.tiled() } else { scales };
    four_bits(random, [rows, cols], codebook, scales)
}

fn mxfp8(random: &mut Random, rows: usize, cols: usize) -> Packed {
    let stored = bytes(random, 256 * (cols / 32 + 3), 126, 3);
    let scales = BlockScales::powers_of_two(32).stored_in(Arc::new(stored), 0);
    let codes = random.weights(Format::F8E4M3, rows, cols);
    codes.with_block_scales(scales.tiled()).unwrap()
}

fn nf4(random: &mut Random, rows: usize, cols: usize, is_nested: bool) -> Packed {
    let blocks = (rows * cols).div_ceil(64);
    let scales = if is_nested {
        let nested = NestedScales {
            levels: std::array::from_fn(|byte| byte as f32 / 128.0 - 1.0),
            factors: factors(random, blocks.div_ceil(16), 0.02),
            run: 16,
            offset: 0.1,
        };
        BlockScales::nested(64, nested).stored_in(Arc::new(bytes(random, blocks, 0, 256)), 0)
    } else {
        let floats = Format::F32.encode(&factors(random, blocks, 0.1)).unwrap();
        // They may lie at any alignment.
        BlockScales::floats(64).stored_in(Arc::new([&[0], &floats[..]].concat()), 1)
    };
    let codebook = Codebook {
        levels: std::array::from_fn(|code| (code as f32 / 7.5 - 1.0).tan()),
        high_first: true,
    };
    four_bits(random, [rows, cols], codebook, scales)
}

fn with_awq(random: &mut Random, packed: Packed) -> Packed {
    let factors = factors(random, packed.cols(), 0.75);
    packed.with_column_factors(factors).unwrap()
}

/// Those that a GPU decodes as they are stored.
fn usual_packings(random: &mut Random) -> Vec<Packed> {
    let [awq_nvfp4, awq_convrot] = [nvfp4(random, 24, 96, true), convrot(random, 24, 64, 64)];
    vec![
        int8(random, 24, 104),
        convrot(random, 24, 96, 4),
        convrot(random, 24, 48, 16),
        convrot(random, 24, 384, 64),
        convrot(random, 24, 4352, 256),
        nvfp4(random, 136, 96, true),
        nvfp4(random, 24, 544, false),
        mxfp8(random, 136, 160),
        nf4(random, 24, 576, false),
        // Its blocks straddle its rows.
        nf4(random, 24, 96, true),
        with_awq(random, awq_nvfp4),
        with_awq(random, awq_convrot),
    ]
}

/// Those that a GPU has as BF16.
fn rare_packings(random: &mut Random) -> Vec<Packed> {
    let floats = random.weights(Format::F16, 24, 64);
    vec![
        int8(random, 24, 12),
        convrot(random, 24, 1024, 1024),
        nf4(random, 24, 36, false),
        with_awq(random, floats),
    ]
}

fn decoding_gives_the_hosts_bits<B: Backend>(subject: &Subject<B>) {
    let backend = &subject.backend;
    let mut random = Random(1);
    for packed in [usual_packings(&mut random), rare_packings(&mut random)].concat() {
        // As an embedding is read.
        let packed = packed.pick_rows([packed.rows() - 1, 0, 17, 17]).unwrap();
        let decoded = backend.decode(&packed, Element::F32).unwrap();
        let is_same = backend.download(&decoded).unwrap() == packed.decode().unwrap();
        assert!(is_same, "{}: {packed:?}", subject.name);
    }
}

fn every_packing_multiplies<B: Backend>(subject: &Subject<B>) {
    let backend = &subject.backend;
    let mut random = Random(2);
    let usual = usual_packings(&mut random)
        .into_iter()
        .map(|packed| (packed, false));
    let rare = rare_packings(&mut random)
        .into_iter()
        .map(|packed| (packed, true));
    for (packed, is_rare) in usual.chain(rare) {
        let parts = [packed];
        let weights = match is_rare {
            true => subject.transcoded(&parts),
            false => Grid::decoded(&parts),
        };
        check_matmul_as(subject, 1, &parts, &weights, Precision::Exact);
        check_matmul_as(subject, 66, &parts, &weights, Precision::Exact);
        check_matmul_as(subject, 66, &parts, &weights, Precision::Fast);

        let x = random.grid(2, parts[0].cols(), 1.0);
        let matrix = backend.matrix(&parts, None, Role::Stem).unwrap();
        let floats = subject.upload(&x, Element::F32);
        let found = backend.linear(&floats, &matrix, Linear::plain()).unwrap();
        subject.check(&parts, &found, &x.times(&weights));
    }
}

fn stacks_mix_packings_and_choose_rows<B: Backend>(subject: &Subject<B>) {
    let random = &mut Random(3);
    let alike = [
        convrot(random, 40, 256, 256).slice_rows(8..32).unwrap(),
        convrot(random, 8, 256, 256)
            .pick_rows((0..8).rev())
            .unwrap(),
    ];
    let two_groups = [convrot(random, 16, 256, 256), convrot(random, 16, 256, 64)];
    let mixed = [
        convrot(random, 8, 256, 256),
        nvfp4(random, 140, 256, true).slice_rows(120..136).unwrap(),
        nf4(random, 16, 256, true).slice_rows(8..16).unwrap(),
        mxfp8(random, 40, 256).pick_rows(32..40).unwrap(),
        random.weights(Format::BF16, 8, 256),
    ];
    for parts in [&alike[..], &two_groups, &mixed] {
        check_matmul(subject, 3, parts, Precision::Exact);
        check_matmul(subject, 66, parts, Precision::Fast);
    }
}

/// The inputs that the rotation turns into `rotated`, since it is its own inverse.
fn unrotated(rotated: Vec<u8>, cols: usize, group: usize) -> Grid {
    let rotated = Packed::new(Format::I8, rotated.len() / cols, cols, rotated).unwrap();
    Grid::decoded(&[rotated.with_convrot(group).unwrap()])
}

fn multiply_fast<B: Backend>(subject: &Subject<B>, x: &Grid, weights: Packed) -> Vec<f32> {
    let backend = subject.backend.with_precision(Precision::Fast);
    let matrix = backend.matrix(&[weights], None, Role::Block).unwrap();
    let found = backend.linear(subject.framed(x).view(), &matrix, Linear::plain());
    backend.download(&found.unwrap()).unwrap()
}

/// A token that rotates to one channel loses nothing in rounding, and gives that column of codes
/// back. Weights that were rounded a second time would be off by up to a whole code.
fn convrot_codes_are_multiplied_as_stored<B: Backend>(subject: &Subject<B>) {
    const TOKENS: usize = 40;
    const ROWS: usize = 24;
    for (cols, group) in [(2304, 256), (192, 64)] {
        let channel = |token: usize| token * 59 % cols;
        let mut one_hot = vec![0; TOKENS * cols];
        for token in 0..TOKENS {
            one_hot[token * cols + channel(token)] = 1;
        }
        let codes = codes(&mut Random(4), Format::I8, ROWS, cols);
        let stored = Grid::decoded(std::slice::from_ref(&codes));
        let x = unrotated(one_hot, cols, group);
        let found = multiply_fast(subject, &x, codes.with_convrot(group).unwrap());
        for (at, found) in found.into_iter().enumerate() {
            let code = stored.at(at % ROWS, channel(at / ROWS));
            // Hopper rounds a sum to BF16 before it scales it. That error is in proportion to the
            // code, so the small codes still tell.
            let is_exact = (f64::from(found) - code).abs() < 1e-3 + code.abs() / 128.0;
            assert!(is_exact, "{}: {found} is not {code}", subject.name);
        }
    }
}

/// Without VNNI, x86 adds pairs of products in 16 bits.
fn extreme_codes_do_not_saturate<B: Backend>(subject: &Subject<B>) {
    let rows = [[127; 256], [0x80; 256]].concat();
    let weights = Packed::new(Format::I8, 2, 256, rows).unwrap();
    let x = unrotated([[1; 256], [0xff; 256]].concat().repeat(4), 256, 256);
    let found = multiply_fast(subject, &x, weights.with_convrot(256).unwrap());
    let expected = [127.0, -128.0, -127.0, 128.0].repeat(4);
    for (found, code) in found.into_iter().zip(expected) {
        let is_exact = (found / 256.0 - code).abs() < 1e-3;
        assert!(
            is_exact,
            "{}: {found} is not 256 times {code}",
            subject.name
        );
    }
}

/// Streamed and resident, and often enough for the next matrix to be foreseen.
fn convrot_with_everything_fused<B: Backend>(subject: &Subject<B>) {
    let random = &mut Random(5);
    let fast = subject.backend.with_precision(Precision::Fast);
    let x = random.grid(66, 512, 3.0);
    let mut layers = Vec::new();
    for backend in [fast.clone(), fast.with_streaming(1.0)] {
        let parts = [convrot(random, 40, 512, 256), convrot(random, 40, 512, 256)];
        let sums = x.normalized(false, 1e-6).times(&Grid::decoded(&parts));
        let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
        layers.push((
            matrix,
            gated(&sums, Activation::Sigmoid),
            gated(&sums, Activation::Silu),
        ));
    }
    let input = subject.framed(&x);
    for step in 0..4 {
        for (matrix, with_sigmoid, with_silu) in &layers {
            let (activation, expected) = match step {
                0 => (Activation::Sigmoid, with_sigmoid),
                _ => (Activation::Silu, with_silu),
            };
            let fused = Linear::normed(Norm::rms(1e-6)).gated(activation);
            let found = fast.linear(input.view(), matrix, fused).unwrap();
            subject.check_fast(step, &found, expected);
        }
    }
}

/// An adapter belongs to the weights as they were before their rotation.
fn adapters_apply_on_top<B: Backend>(subject: &Subject<B>) {
    let random = &mut Random(6);
    let parts = [
        convrot(random, 104, 256, 256),
        nvfp4(random, 104, 256, true),
        nf4(random, 104, 256, false),
    ];
    let x = random.grid(66, 256, 1.0);
    let input = subject.framed(&x);
    for part in parts.chunks(1) {
        let (adapters, merged) = chain(random, &Grid::decoded(part));
        for precision in [Precision::Exact, Precision::Fast] {
            let backend = subject.backend.with_precision(precision);
            let matrix = backend.matrix(part, None, Role::Block).unwrap();
            let run = || {
                backend
                    .linear(input.view(), &matrix, Linear::plain())
                    .unwrap()
            };
            let before = backend.download(&run()).unwrap();
            backend.adapt(&matrix, &adapters).unwrap();
            match precision {
                Precision::Exact => subject.check(part, &run(), &x.times(&merged)),
                _ => subject.check_fast(part, &run(), &x.times(&merged)),
            }
            backend.adapt(&matrix, &[]).unwrap();
            let is_restored = backend.download(&run()).unwrap() == before;
            assert!(is_restored, "{}: {part:?} has a residue", subject.name);
        }
    }
}

#[test]
fn a_gpu_holds_them_packed() {
    const SIDE: usize = 16384;
    let empty = |format| Packed::without_data(format, SIDE, SIDE).unwrap();
    let with = |format, scales| empty(format).with_block_scales(scales).unwrap();
    for (packed, bits) in [
        (empty(Format::I8).with_convrot(256).unwrap(), 8.0),
        (with(Format::U4, BlockScales::fp8(16, 1.0).tiled()), 4.5),
        (with(Format::U4, BlockScales::floats(64)), 4.5),
        (with(Format::F8E4M3, BlockScales::powers_of_two(32)), 8.25),
    ] {
        let backend = DryRun::cuda();
        let _matrix = backend.matrix(&[packed], None, Role::Block).unwrap();
        let found = 8.0 * backend.memory().in_use as f64 / (SIDE * SIDE) as f64;
        assert!((bits..bits + 0.1).contains(&found), "{found} for {bits}");
    }
}

#[test]
fn what_does_not_fit_its_codes_is_refused() {
    let int8 = || Packed::new(Format::I8, 2, 96, [0; 192]).unwrap();
    let short = BlockScales::powers_of_two(32).stored_in(Arc::new([0; 511]), 0);
    assert!(int8().with_block_scales(short.clone()).is_ok());
    assert!(int8().with_block_scales(short.tiled()).is_err());
    assert!(int8().with_block_scales(BlockScales::floats(32)).is_err());
    assert!(int8().with_column_factors(vec![1.0; 95]).is_err());
    for group in [0, 8, 64] {
        assert!(int8().with_convrot(group).is_err());
    }
}
