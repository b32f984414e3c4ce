//! `doctor`, `bench`, and what becomes of a GPU that fails its checks.

use serde_json::Value;

use crate::support::{Folder, Outcome};

/// Whether the GPU is an emulator's that launches nothing, so that every result is zeros.
fn computes_nothing() -> bool {
    std::env::var_os("CUDA_EMU_NO_KERNELS").is_some()
}

fn one_object(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

#[test]
fn doctor_lists_cuda_and_the_cpu_with_a_reason_for_each() {
    let folder = Folder::new();
    let report = one_object(&folder.succeed("doctor --json"));
    let [gpu, .., cpu] = &report["devices"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    assert_eq!([&gpu["device"], &cpu["device"]], ["cuda", "cpu"]);
    assert_eq!(cpu["usable"], true);
    assert!(!gpu["reason"].as_str().unwrap().is_empty());

    let checks = gpu["checks"].as_array().unwrap();
    let all_passed = !checks.is_empty() && checks.iter().all(|check| check["problem"].is_null());
    assert_eq!(gpu["usable"], all_passed, "{gpu}");
    if all_passed {
        assert_eq!(folder.list(".store/cuda").len(), 1, "the verdicts are kept");
    }
}

#[test]
fn a_cuda_card_that_computes_nothing_is_never_used() {
    if !computes_nothing() {
        return;
    }
    let folder = Folder::new();
    let small = "generate star -m demo --width 32 --height 32 --steps 1 --json";

    let asked = folder.run(&format!("{small} --device cuda -o asked.png"));
    assert_eq!(asked.code, Some(1));
    assert!(
        asked.stderr.contains("failed its check"),
        "{}",
        asked.stderr
    );
    assert!(!folder.join("asked.png").exists());

    let chosen = folder.succeed(small);
    assert_eq!(one_object(&chosen)["device"], "cpu");
    assert!(chosen.stderr.contains("failed its check"));

    let mut unchecked = folder.command(small);
    let unchecked = Outcome::of(unchecked.env("GGDIT_CUDA", "check=0"));
    assert_eq!(one_object(&unchecked)["device"], "cuda");
}

#[test]
fn only_a_gpu_is_tuned() {
    let outcome = Folder::new().run("bench --tune --device cpu");
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.stderr.contains("only a GPU has tilings"));
}

#[test]
fn bench_finds_a_missing_model_before_it_times_anything() {
    let outcome = Folder::new().run("bench --device cpu --model absent.gguf");
    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(1), ""));
    assert!(outcome.stderr.contains("absent.gguf"));
}

#[test]
fn auto_never_takes_a_software_wgpu_adapter_and_doctor_checks_one_that_is_named() {
    let Some(adapter) = xtask::fixtures::adapter() else {
        return;
    };
    let folder = Folder::new();
    if adapter.info().adapter_kind == ggml_kernels::AdapterKind::Software {
        let chosen =
            folder.succeed("generate star -m demo --width 32 --height 32 --steps 1 --json");
        assert_ne!(one_object(&chosen)["device"], "wgpu");
    }
    let report = one_object(&folder.succeed("doctor --device wgpu --json"));
    let [gpu] = &report["devices"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    assert_eq!(gpu["usable"], true, "{gpu}");
    assert_eq!(gpu["name"], adapter.info().name);
    assert_eq!(folder.list(".store/wgpu").len(), 1, "the verdicts are kept");
}

#[test]
fn a_wgpu_plan_keeps_to_the_largest_buffer() {
    if xtask::fixtures::adapter().is_none() {
        return;
    }
    let folder = Folder::new();
    let generate = |side: usize| {
        let line = format!(
            "generate star -m demo --width {side} --height {side} --steps 1 --json --device wgpu"
        );
        Outcome::of(folder.command(&line).env("GGDIT_WGPU", "check=0,buffer=4"))
    };
    let tiled = generate(256);
    assert!(tiled.stderr.contains("in tiles of"), "{}", tiled.stderr);
    assert_eq!(one_object(&tiled)["device"], "wgpu");

    let refused = generate(4096);
    assert_eq!(refused.code, Some(1));
    let says_why =
        refused.stderr.contains("this GPU's hold 4.2 MB; ") && refused.stderr.contains("would fit");
    assert!(says_why, "{}", refused.stderr);
}

#[test]
fn a_wgpu_adapter_that_is_not_there_is_an_error() {
    let outcome = Folder::new().run("generate star -m demo --device wgpu:99");
    assert_eq!(outcome.code, Some(1));
    let causes = ["there is no adapter 99", "no GPU has a Vulkan"];
    assert!(
        causes.iter().any(|cause| outcome.stderr.contains(cause)),
        "{}",
        outcome.stderr
    );
}
