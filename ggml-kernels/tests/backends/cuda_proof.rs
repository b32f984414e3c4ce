//! The checks before a kernel's first use, their fallbacks, and the tuner.

use std::fs;
use std::time::Duration;

use ggml_kernels::{
    Backend, Benchmark, Cuda, Element, Error, Format, GpuOptions, Linear, Precision, Role,
};

use crate::grid::Random;
use crate::subject::{gpu, only_file};

/// The kernel of a matmul that is large for four multiprocessors.
fn gemm_kernel(gpu: &Cuda, precision: Precision) -> String {
    let weights = [Random(1).weights(Format::F16, 2048, 64)];
    let matrix = gpu
        .with_precision(precision)
        .matrix(&weights, None, Role::Block)
        .unwrap();
    let x = gpu.zeros(128, 64, Element::Activation).unwrap();
    let (_, kernels) = gpu
        .profile(|| gpu.linear(&x, &matrix, Linear::plain()).unwrap())
        .unwrap();
    let mut names = kernels.into_iter().map(|kernel| kernel.name);
    names.find(|name| name.starts_with("gemm")).unwrap()
}

#[test]
fn every_kernel_passes_and_one_that_is_remembered_as_wrong_is_not_used() {
    if gpu("", 0).is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let settings = format!(
        "{},multiprocessors=4",
        GpuOptions::from_env(Cuda::VARIABLE).settings
    );
    let options = GpuOptions::new(&settings).remembering_in(folder.path());
    let verdicts = Cuda::check(0, &options).unwrap();
    assert!(verdicts.len() > 20);
    for verdict in verdicts {
        assert_eq!(verdict.problem, None, "{verdict}");
    }
    let usual = gemm_kernel(&Cuda::open(0, &options).unwrap(), Precision::Exact);

    let file = only_file(folder.path());
    let passes = fs::read_to_string(&file).unwrap();
    let blame = |module: &str| {
        let line = |line: &str| {
            if line.starts_with(&format!("{module} for")) {
                format!("{line}smoke\n")
            } else {
                format!("{line}\n")
            }
        };
        fs::write(&file, passes.lines().map(line).collect::<String>()).unwrap();
    };
    let module = usual.strip_suffix("::gemm").unwrap();
    if module != "gemm_mma bf16-128x128" {
        blame(module);
        let gpu = Cuda::open(0, &options).unwrap();
        let [fallback] = gpu.fallbacks() else {
            panic!("{:?}", gpu.fallbacks())
        };
        assert!(
            fallback
                .to_string()
                .contains("failed its check (smoke), so the GPU runs with")
        );
        assert_ne!(gemm_kernel(&gpu, Precision::Exact), usual);
    }

    if passes.contains("gemm_mma int8-128x128 for") {
        blame("gemm_mma int8-128x128");
        let gpu = Cuda::open(0, &options).unwrap();
        assert!(!gemm_kernel(&gpu, Precision::Fast).contains("int8"));
    }

    blame("pointwise");
    assert!(matches!(
        Cuda::open(0, &options),
        Err(Error::FailedCheck(_))
    ));
    assert_eq!(fs::read_to_string(&file).unwrap(), "", "no pass is kept");
    Cuda::open(0, &GpuOptions::new("check=0").remembering_in(folder.path())).unwrap();
}

#[test]
fn stored_winners_apply_unless_the_user_says_otherwise() {
    if gpu("", 0).is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let options = |settings| {
        let settings = format!("check=0,kernels=mma,multiprocessors=4,{settings}");
        GpuOptions::new(&settings).remembering_in(folder.path())
    };
    let benchmarks = [Benchmark::Matmul {
        tokens: 65,
        outputs: 64,
        inputs: 256,
    }];
    let mut tried = Vec::new();
    let winners = Cuda::tune(0, &options(""), &benchmarks, Duration::ZERO, &mut |trial| {
        assert!(trial.timing.is_correct, "{trial:?}");
        tried.push(trial.setting.clone());
    });
    assert!(
        tried
            .iter()
            .any(|setting| setting == "tiling.int8.deep=128x256")
    );
    let file = only_file(folder.path());
    assert_eq!(fs::read_to_string(&file).unwrap().trim(), winners.unwrap());

    let kernel =
        |settings| gemm_kernel(&Cuda::open(0, &options(settings)).unwrap(), Precision::Fast);
    for tiling in ["128x128", "128x256"] {
        fs::write(&file, format!("tiling.int8.wide={tiling}\n")).unwrap();
        assert_eq!(kernel(""), format!("gemm_mma int8-{tiling}::gemm"));
    }
    assert_eq!(kernel("tiling=128x128"), "gemm_mma int8-128x128::gemm");
    fs::write(&file, "a setting of another release").unwrap();
    assert!(kernel("").starts_with("gemm_mma int8"));
}
