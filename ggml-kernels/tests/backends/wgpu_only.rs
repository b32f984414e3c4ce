//! What only the wgpu backend has: its tiles, its limits, its checks and its tuner.

use std::fs;
use std::time::Duration;

use ggml_kernels::{
    Activation, Backend, Benchmark, Cancel, DryRun, Element, Error, Format, GpuOptions, Linear,
    Precision, Role, Wgpu,
};

use crate::attention::{Case, FAST, attend};
use crate::grid::{Grid, Random};
use crate::linear::{check_matmul, gated};
use crate::memory::Toy;
use crate::subject::{Subject, adapter, cooperative_adapter, only_file};

#[test]
fn every_tile_multiplies() {
    if adapter("", 4).is_none() {
        return;
    }
    // More than one tile each way, and more than one band of tiles, with ragged edges.
    let parts = [Random(1).weights(Format::BF16, 140, 72)];
    let check = |subject: Option<Subject<Wgpu>>, precision| {
        subject.inspect(|subject| check_matmul(subject, 1100, &parts, precision));
    };
    check(adapter("tile.f32=128x128x16", 4), Precision::Exact);
    for tile in ["128x128x8", "128x64x8", "128x64x4", "64x64x4"] {
        check(adapter(&format!("tile.f32={tile}"), 4), Precision::Exact);
        check(adapter(&format!("tile.int8={tile}"), 4), Precision::Fast);
    }
    check(
        cooperative_adapter("tile.f16=128x128x64,lanes=32"),
        Precision::Exact,
    );
    for tile in ["128x128x64", "128x64x64", "128x64x32", "64x64x32"] {
        check(
            cooperative_adapter(&format!("tile.f16={tile}")),
            Precision::Exact,
        );
    }
}

/// With an odd number of outputs, so that the last panel's halves are padded.
#[test]
fn a_gated_matrix_may_take_many_panels() {
    let mut random = Random(1);
    let parts = [90, 60].map(|rows| random.weights(Format::Q8_0, rows, 288));
    let x = random.grid(70, 288, 1.0);
    let expected = gated(&x.times(&Grid::decoded(&parts)), Activation::Silu);
    let subjects = [adapter("panel=48", 4), cooperative_adapter("panel=48")];
    for subject in subjects.iter().flatten() {
        let backend = &subject.backend;
        let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
        let fused = Linear::plain().gated(Activation::Silu);
        let found = backend.linear(subject.framed(&x).view(), &matrix, fused);
        subject.check("gated", &found.unwrap(), &expected);
    }
}

#[test]
fn values_far_outside_f16_pass_through_cooperative_matrices() {
    let Some(subject) = cooperative_adapter("") else {
        return;
    };
    let backend = &subject.backend;
    let mut random = Random(2);
    for power in [-30, 30] {
        let large = 2_f64.powi(power);
        let x = random.grid(70, 64, large);
        let parts = [random.grid(48, 64, large).packed(Format::BF16)];
        let matrix = backend.matrix(&parts, None, Role::Block).unwrap();
        let input = subject.framed(&x);
        let expected = x.times(&Grid::decoded(&parts));
        let found = backend.linear(input.view(), &matrix, Linear::plain());
        subject.check(power, &found.unwrap(), &expected);

        let filter = backend
            .filter(ggml_kernels::Conv::new(64, 48, 1), &parts[0], None)
            .unwrap();
        subject.check(
            power,
            &backend.conv2d(input.view(), (7, 10), &filter).unwrap(),
            &expected,
        );

        let case = Case {
            sequences: &[(70, 70)],
            ..FAST
        };
        let scaled = |x: Grid, factor: f64| x.map(|value, _, _| value * factor);
        let (found, expected) = attend(&subject, case, |[q, k, v]| {
            [scaled(q, large), scaled(k, large.recip()), scaled(v, large)]
        });
        subject.check_framed(power, &found, &expected);
    }
}

/// Some queries' scores rise from key to key, by less and by more than cooperative attention leaves room for.
#[test]
fn attention_follows_peaks_that_keep_rising() {
    // With more lanes than it has, a workgroup has spare subgroups, and several threads share a query.
    let subjects = [
        adapter("", 4),
        cooperative_adapter(""),
        cooperative_adapter("lanes=32"),
    ];
    for subject in subjects.iter().flatten() {
        let case = Case {
            sequences: &[(70, 200)],
            size: 128,
            scale: Some(1.0),
            ..FAST
        };
        let (found, expected) = attend(subject, case, |[q, k, v]| {
            let slope = |query: usize| (query % 5) as f64 / 16.0;
            [
                q.map(|_, query, col| if col == 0 { slope(query) } else { 0.0 }),
                k.map(|_, key, _| key as f64),
                v,
            ]
        });
        subject.check_framed("rising scores", &found, &expected);
    }
}

#[test]
fn results_do_not_depend_on_panels_submissions_or_streaming() {
    let step = |settings, streamed_share| {
        let backend = adapter(settings, 4)?
            .backend
            .with_precision(Precision::Fast);
        let backend = backend.with_streaming(streamed_share);
        let toy = Toy::new(&backend, 70, 128).unwrap();
        Some(backend.download(&toy.step(&backend).unwrap()).unwrap())
    };
    assert!(step("", 0.0) == step("panel=64,submit=0.001", 1.0));
}

#[test]
fn long_work_is_cut_into_short_submissions_and_stops_between_them() {
    let Some(subject) = adapter("submit=0.01,tile.f32=64x64x4", 4) else {
        return;
    };
    let cancel = Cancel::new();
    let gpu = subject.backend.with_cancel(cancel.clone());
    let weights = Random(3).weights(Format::Q8_0, 256, 256);
    let matrix = gpu
        .matrix(std::slice::from_ref(&weights), None, Role::Block)
        .unwrap();
    let x = gpu.zeros(1024, 256, Element::Activation).unwrap();
    let (_, kernels) = gpu
        .profile(|| gpu.linear(&x, &matrix, Linear::plain()).unwrap())
        .unwrap();
    let gemm = kernels
        .iter()
        .find(|it| it.name.starts_with("gemm"))
        .unwrap();
    // So the host never gets a step ahead, and a pipeline that waited for that would report each step late.
    assert!(!gpu.queues_work());
    assert!(gemm.operations / gemm.launches as f64 <= 0.01e9, "{gemm:?}");

    // More than 10¹² multiply-adds, which end with an error only if they are stopped on the way.
    let tall = gpu.zeros(100_000, 64, Element::Activation).unwrap();
    gpu.synchronize().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            cancel.cancel();
        });
        let outcome = gpu.attention([tall.view(); 3], ggml_kernels::Attention::new(64));
        assert!(matches!(outcome, Err(Error::Cancelled)));
    });
    cancel.reset();
    check_matmul(&subject, 40, &[weights], Precision::Exact);
}

#[test]
fn a_matrix_may_pass_the_largest_buffer_and_a_tensor_may_not() {
    let Some(subject) = adapter("buffer=1", 4) else {
        return;
    };
    let gpu = &subject.backend;
    assert_eq!(gpu.largest_buffer(), Some(1 << 20));
    let parts = [Random(4).weights(Format::F32, 600, 1024)];
    check_matmul(&subject, 1, &parts, Precision::Exact);
    check_matmul(&subject, 9, &parts, Precision::Exact);

    let error = gpu.empty(513, 512, Element::Activation).unwrap_err();
    assert!(
        error.to_string().contains("needed in one buffer"),
        "{error}"
    );
    gpu.zeros(512, 512, Element::Activation).unwrap();

    let dry_run = gpu.dry_run();
    dry_run.matrix(&parts, None, Role::Block).unwrap();
    dry_run.empty(513, 512, Element::Activation).unwrap();
    assert_eq!(dry_run.largest_buffer(), Some(1 << 20));
    assert_eq!(dry_run.memory().largest, 513 * 512 * 4);
}

#[test]
#[ignore = "it fills the adapter: run it alone, under `ADAPTER_MIB=512 .ci/on-lavapipe`"]
fn a_full_adapter_is_one_error_and_works_on() {
    const COLS: usize = 1 << 16;
    let subject = adapter("", 4).unwrap();
    let gpu = &subject.backend;
    let fill = |rows: usize| {
        let mut held = Vec::new();
        let error = (0..100).find_map(|_| {
            let tensor = gpu.empty(rows, COLS, Element::F32);
            tensor.map(|tensor| held.push(tensor)).err()
        });
        let Some(Error::OutOfMemory {
            requested, in_use, ..
        }) = error
        else {
            panic!("{error:?}")
        };
        assert_eq!(requested, (4 * rows * COLS) as u64);
        assert_eq!(in_use, requested * held.len() as u64);
        held.len()
    };
    let fitting = fill(400);
    assert!(fitting >= 3, "{fitting}");
    // Those buffers now lie idle. None has the size that is wanted next, so they must be given back.
    assert_eq!(fill(399), fitting);

    let parts = [Random(5).weights(Format::Q8_0, 64, 256)];
    check_matmul(&subject, 40, &parts, Precision::Exact);
}

#[test]
fn an_upload_may_pass_many_submissions() {
    let Some(subject) = adapter("", 4) else {
        return;
    };
    let gpu = &subject.backend;
    let len = (18 << 20) + 3;
    let values = Vec::from_iter((0..len).map(|at| (at % 100_003) as f32));
    let tensor = gpu.upload(&values, 1, len, Element::F32).unwrap();
    assert!(gpu.download(&tensor).unwrap() == values);
}

#[test]
fn another_backends_tensor_is_refused() {
    let (Some(first), Some(second)) = (adapter("", 4), adapter("", 4)) else {
        return;
    };
    let x = first.backend.zeros(2, 8, Element::F32).unwrap();
    assert!(matches!(
        second.backend.download(&x),
        Err(Error::Operands { .. })
    ));
    assert_eq!(first.backend.download(&x).unwrap(), [0.0; 16]);
}

#[test]
fn an_adapter_holds_every_format_that_cuda_does_packed() {
    for &format in Format::ALL {
        let bytes = |backend: DryRun| {
            let weights = ggml_kernels::Packed::without_data(format, 16384, 16384).unwrap();
            let _matrix = backend.matrix(&[weights], None, Role::Block).unwrap();
            backend.memory().in_use as f64
        };
        assert!(
            bytes(DryRun::wgpu()) <= 1.001 * bytes(DryRun::cuda()),
            "{format}"
        );
    }
}

fn gemm_kernel(gpu: &Wgpu) -> String {
    let weights = [Random(1).weights(Format::F16, 64, 64)];
    let matrix = gpu
        .with_precision(Precision::Fast)
        .matrix(&weights, None, Role::Block)
        .unwrap();
    let x = gpu.zeros(64, 64, Element::Activation).unwrap();
    let (_, kernels) = gpu
        .profile(|| gpu.linear(&x, &matrix, Linear::plain()).unwrap())
        .unwrap();
    let mut names = kernels.into_iter().map(|kernel| kernel.name);
    names.find(|name| name.starts_with("gemm")).unwrap()
}

#[test]
fn every_kernel_passes_and_one_that_is_remembered_as_wrong_is_not_used() {
    if adapter("", 4).is_none() {
        return;
    }
    let settings = match cooperative_adapter("") {
        Some(_) => "fast=int8,matmul=f16,attention=f16",
        None => "fast=int8",
    };
    let folder = tempfile::tempdir().unwrap();
    let options = GpuOptions::new(settings).remembering_in(folder.path());
    let verdicts = Wgpu::check(0, &options).unwrap();
    assert!(verdicts.len() > 20);
    for verdict in verdicts {
        assert_eq!(verdict.problem, None, "{verdict}");
    }
    assert!(gemm_kernel(&Wgpu::open(0, &options).unwrap()).contains("INT8"));

    let file = only_file(folder.path());
    let blame = |line: &str| match line.starts_with("matmul in int8") {
        true => format!("{line}smoke\n"),
        false => format!("{line}\n"),
    };
    let blamed: String = fs::read_to_string(&file)
        .unwrap()
        .lines()
        .map(blame)
        .collect();
    fs::write(&file, blamed).unwrap();
    let gpu = Wgpu::open(0, &options).unwrap();
    let [fallback] = gpu.fallbacks() else {
        panic!("{:?}", gpu.fallbacks())
    };
    assert!(
        fallback
            .to_string()
            .ends_with("(smoke), so the GPU runs with fast=exact")
    );
    assert!(!gemm_kernel(&gpu).contains("INT8"));
}

#[test]
fn the_tuner_tries_every_tile_and_its_winners_apply() {
    if adapter("", 4).is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let options =
        |settings| GpuOptions::new(&format!("check=0,{settings}")).remembering_in(folder.path());
    let benchmarks = [
        Benchmark::Matmul {
            tokens: 65,
            outputs: 64,
            inputs: 256,
        },
        Benchmark::Attention {
            tokens: 65,
            heads: 1,
            head_size: 64,
        },
    ];
    let mut tried = Vec::new();
    let winners = Wgpu::tune(0, &options(""), &benchmarks, Duration::ZERO, &mut |trial| {
        assert!(trial.timing.is_correct, "{trial:?}");
        tried.push(trial.setting.clone());
    });
    for setting in [
        "matmul=f32,tile.f32=128x64x8",
        "fast=int8,tile.int8=64x64x4",
        "attention=f32,queries=2",
    ] {
        assert!(tried.iter().any(|it| it == setting), "{tried:?}");
    }
    let file = only_file(folder.path());
    assert_eq!(fs::read_to_string(&file).unwrap().trim(), winners.unwrap());

    let kernel = |settings| gemm_kernel(&Wgpu::open(0, &options(settings)).unwrap());
    fs::write(&file, "fast=int8").unwrap();
    assert!(kernel("").contains("INT8"));
    assert!(!kernel("fast=exact").contains("INT8"));
}
