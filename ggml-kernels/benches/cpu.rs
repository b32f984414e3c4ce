//! The CPU backend at ERNIE-Image's shapes, on one thread unless `THREADS` says otherwise. `SET`
//! may name an instruction set, such as `AVX2`.
//!
//! Throughput is in floating-point operations where an operation multiplies, counted as the plain
//! method would do them, and otherwise in values.
//! One thread is timed by its CPU time, which other programs disturb less.

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use cpu_time::ThreadTime;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};
use ggml_kernels::{
    Activation, Adapter, Attention, Backend, Conv, Cpu, Element, Format, GroupNorm, InstructionSet,
    Linear, Matrix, Norm, Output, Packed, Pairing, Precision, Result, Role, Rope, Tensor,
};

const WIDTH: usize = 4096;
const HIDDEN: usize = 12_288;
const HEAD: usize = 128;
/// A 512² image.
const TOKENS: usize = 1024;

fn main() -> Result<()> {
    let threads =
        std::env::var("THREADS").map_or(1, |count| count.parse().expect("THREADS is a number"));
    let cpu = match std::env::var("SET") {
        Ok(name) => {
            let mut sets = InstructionSet::available().into_iter();
            let set = sets.find(|set| set.to_string() == name);
            Cpu::with_instruction_set(threads, set.expect("SET is one that this CPU has"))?
        }
        Err(_) => Cpu::with_threads(threads)?,
    };
    let brief = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200));
    let mut criterion = brief
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    type Group = fn(&mut Bench<'_>, &Cpu) -> Result<()>;
    let groups: [(&str, Group); 6] = [
        ("decode", decode),
        ("matmul", matmul),
        ("attention", attention),
        ("conv", conv),
        ("norm", norms),
        ("block", block),
    ];
    for (name, run) in groups {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        run(&mut Bench { group, threads }, &cpu)?;
    }
    criterion.final_summary();
    Ok(())
}

struct Bench<'a> {
    group: BenchmarkGroup<'a, WallTime>,
    threads: usize,
}

impl Bench<'_> {
    fn time<T>(&mut self, name: impl ToString, work: usize, mut run: impl FnMut() -> Result<T>) {
        let mut repeat = |count| {
            let wall = Instant::now();
            let busy = ThreadTime::now();
            (0..count).for_each(|_| drop(run().expect("the operands fit")));
            if self.threads == 1 {
                busy.elapsed()
            } else {
                wall.elapsed()
            }
        };
        self.group.throughput(Throughput::Elements(work as u64));
        self.group
            .bench_function(name.to_string(), |bencher| bencher.iter_custom(&mut repeat));
    }
}

/// `len` values of a short run of noise in ±`limit`, repeated.
fn noise(len: usize, limit: f32) -> Vec<f32> {
    let run: Vec<f32> = (0..4099).map(|i| ((i * i) as f32).sin() * limit).collect();
    let mut values = run.repeat(len.div_ceil(run.len()));
    values.truncate(len);
    values
}

fn tensor(cpu: &Cpu, rows: usize, cols: usize, element: Element) -> Result<Tensor<Cpu>> {
    cpu.upload(&noise(rows * cols, 1.0), rows, cols, element)
}

/// A matrix that repeats some rows, since encoding takes longer than anything that is timed here.
/// With only one, its columns would all look uneven enough to need boosts.
fn weights(format: Format, rows: usize, cols: usize) -> Result<Packed> {
    let distinct = rows.min(128);
    let bytes = match format.can_encode() {
        true => format.encode(&noise(distinct * cols, (cols as f32).powf(-0.5)))?,
        false => vec![0x25; distinct * cols / format.block_len() * format.block_bytes()],
    };
    Packed::new(format, rows, cols, bytes.repeat(rows / distinct))
}

/// Into a buffer that fits the L2 cache, as the kernels do.
fn decode(bench: &mut Bench<'_>, cpu: &Cpu) -> Result<()> {
    for &format in Format::ALL {
        let rows = weights(format, 16, WIDTH)?;
        bench.time(format, 16 * WIDTH, || cpu.decode(&rows, Element::F32));
    }
    Ok(())
}

fn matmul(bench: &mut Bench<'_>, cpu: &Cpu) -> Result<()> {
    for format in [Format::F32, Format::Q4_K, Format::Q8_0, Format::Q5_1] {
        let parts = [weights(format, WIDTH, WIDTH)?];
        for (name, precision, role) in [
            ("Exact", Precision::Exact, Role::Block),
            ("Shorts", Precision::Fast, Role::SensitiveBlock),
            ("Fast", Precision::Fast, Role::Block),
        ] {
            let matrix = cpu.with_precision(precision).matrix(&parts, None, role)?;
            for tokens in [1, 64, TOKENS] {
                let x = tensor(cpu, tokens, WIDTH, Element::Activation)?;
                let flops = 2 * tokens * WIDTH * WIDTH;
                bench.time(format!("{format}/{name}/{tokens}"), flops, || {
                    cpu.linear(&x, &matrix, Linear::plain())
                });
            }
        }
    }
    Ok(())
}

/// The transformer's at 512² and (a quarter of its heads) at 1024², and the autoencoder's at 512².
fn attention(bench: &mut Bench<'_>, cpu: &Cpu) -> Result<()> {
    for (tokens, heads, size) in [
        (TOKENS + 64, 32, HEAD),
        (4 * TOKENS + 64, 8, HEAD),
        (4096, 1, 512),
    ] {
        let qkv = tensor(cpu, tokens, 3 * heads * size, Element::Activation)?;
        let flops = 4 * tokens * tokens * heads * size;
        for precision in [Precision::Exact, Precision::Fast] {
            bench.time(
                format!("{tokens}x{heads}x{size}/{precision:?}"),
                flops,
                || cpu.attention(qkv.chunks(), Attention::new(size).precision(precision)),
            );
        }
    }
    Ok(())
}

/// The autoencoder's levels at 256².
fn conv(bench: &mut Bench<'_>, cpu: &Cpu) -> Result<()> {
    for (side, channels) in [(64, 512), (128, 256), (256, 128)] {
        let weights = weights(Format::F32, channels, 9 * channels)?;
        let conv = Conv::new(channels, channels, 3);
        let flops = 18 * side * side * channels * channels;
        for (name, conv, from) in [("same", conv, side), ("up", conv.upsampling(), side / 2)] {
            let filter = cpu.filter(conv, &weights, None)?;
            let x = tensor(cpu, from * from, channels, Element::Activation)?;
            bench.time(format!("{side}x{side}x{channels}/{name}"), flops, || {
                cpu.conv2d(&x, (from, from), &filter)
            });
        }
    }
    Ok(())
}

fn norms(bench: &mut Bench<'_>, cpu: &Cpu) -> Result<()> {
    let mut x = tensor(cpu, TOKENS, WIDTH, Element::Activation)?;
    let row = tensor(cpu, 1, WIDTH, Element::F32)?;
    let table = tensor(cpu, TOKENS, HEAD, Element::F32)?;
    let short = row.slice_cols(..HEAD);
    let values = TOKENS * WIDTH;
    bench.time("modulated", values, || {
        cpu.norm(&x, Norm::rms(1e-6).weight(&row).scale(&row).shift(&row))
    });
    for pairing in [Pairing::HalfSplit, Pairing::Adjacent] {
        let rope = Rope::new(HEAD)
            .norm(short, 1e-6)
            .rotate(&table, &table, pairing);
        let mut heads = cpu.convert(&x, 1.0, Element::Activation)?;
        bench.time(format!("rope/{pairing:?}"), values, || {
            cpu.copy(&x, &mut heads)
                .and_then(|()| cpu.rope(&mut heads, rope))
        });
    }
    x = x.reshape(values / HEAD, HEAD)?;
    bench.time("group", values, || {
        cpu.group_norm(
            &x,
            GroupNorm::new(32, 1e-6, short, short).activation(Activation::Silu),
        )
    });
    Ok(())
}

struct Block {
    qkv: Matrix<Cpu>,
    out: Matrix<Cpu>,
    gate_up: Matrix<Cpu>,
    down: Matrix<Cpu>,
}

impl Block {
    fn new(cpu: &Cpu, loras: usize) -> Result<Self> {
        let stack = |linears: usize, [rows, cols]: [usize; 2]| -> Result<_> {
            let parts = [weights(Format::Q4_K, linears * rows, cols)?];
            let matrix = cpu.matrix(&parts, None, Role::Block)?;
            let up = weights(Format::BF16, rows, 32)?;
            let down = weights(Format::BF16, 32, cols)?;
            let adapters = (0..linears * loras)
                .map(|i| Adapter::low_rank(i % linears * rows, 0.01, up.clone(), down.clone()));
            cpu.adapt(&matrix, &adapters.collect::<Result<Vec<_>>>()?)?;
            Ok(matrix)
        };
        Ok(Self {
            qkv: stack(3, [WIDTH, WIDTH])?,
            out: stack(1, [WIDTH, WIDTH])?,
            gate_up: stack(2, [HIDDEN, WIDTH])?,
            down: stack(1, [WIDTH, HIDDEN])?,
        })
    }
}

/// One of ERNIE's 36 blocks in Q4_K, bare and with four LoRAs of rank 32 on each of its seven
/// matrices.
fn block(bench: &mut Bench<'_>, cpu: &Cpu) -> Result<()> {
    let flops = 2 * TOKENS * WIDTH * (4 * WIDTH + 3 * HIDDEN + 2 * TOKENS);
    let input = tensor(cpu, TOKENS, WIDTH, Element::Activation)?;
    let row = tensor(cpu, 1, WIDTH, Element::F32)?;
    let table = tensor(cpu, TOKENS, HEAD, Element::F32)?;
    let normed = Linear::normed(Norm::rms(1e-6).weight(&row).scale(&row).shift(&row));
    let rope = Rope::new(HEAD).norm(row.slice_cols(..HEAD), 1e-6).rotate(
        &table,
        &table,
        Pairing::HalfSplit,
    );

    for (precision, loras) in [Precision::Exact, Precision::Fast]
        .into_iter()
        .flat_map(|each| [(each, 0), (each, 4)])
    {
        let matrices = LazyCell::new(|| {
            Block::new(&cpu.with_precision(precision), loras).expect("the shapes fit")
        });
        bench.time(format!("{precision:?}/{loras}-loras"), flops, || {
            let mut x = cpu.convert(&input, 1.0, Element::Activation)?;
            let mut qkv = cpu.linear(&x, &matrices.qkv, normed)?;
            cpu.rope(qkv.slice_cols_mut(..2 * WIDTH), rope)?;
            let attended =
                cpu.attention(qkv.chunks(), Attention::new(HEAD).precision(precision))?;
            cpu.linear_into(
                &attended,
                &matrices.out,
                Linear::plain(),
                Output::gated_residual(&mut x, &row),
            )?;
            let hidden = cpu.linear(&x, &matrices.gate_up, normed.gated(Activation::Gelu))?;
            cpu.linear_into(
                &hidden,
                &matrices.down,
                Linear::plain(),
                Output::gated_residual(&mut x, &row),
            )
        });
    }
    Ok(())
}
