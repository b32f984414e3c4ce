//! The settings that the tuner tries.

use crate::cuda_plan::linear::operand;
use crate::cuda_plan::settings::{Aspect, Generation, MMA_TILINGS, Settings};
use crate::{Benchmark, Precision};

const SWIZZLE_COLS: [usize; 5] = [512, 1024, 2048, 4096, 8192];

/// Lists of settings, of which at most one each is chosen.
pub fn choices(
    settings: &Settings,
    benchmark: Benchmark,
    precision: Precision,
    earlier: &[Benchmark],
) -> Vec<Vec<String>> {
    if earlier
        .iter()
        .any(|&other| share_settings(other, benchmark))
    {
        return Vec::new();
    }
    let is_wgmma = settings.generation == Generation::Wgmma;
    let one_of = |candidates: &[&str]| candidates.iter().map(|&setting| setting.into()).collect();
    match (benchmark, precision) {
        (
            Benchmark::Matmul {
                outputs, inputs, ..
            },
            _,
        ) => {
            let operand = operand(settings, precision, inputs).name();
            let suffix = format!("{operand}.{}", Aspect::of(outputs, inputs).name());
            let is_built = |tiling: &&str| {
                !is_wgmma
                    && settings
                        .find("gemm_mma", &format!("{operand}-{tiling}"))
                        .is_some()
            };
            let tilings = MMA_TILINGS.into_iter().filter(is_built);
            let tilings = tilings.map(|tiling| format!("tiling.{suffix}={tiling}"));
            let swizzles = SWIZZLE_COLS.map(|cols| format!("swizzle.{suffix}={cols}"));
            vec![tilings.collect(), swizzles.into()]
        }
        (Benchmark::Attention { .. }, Precision::Exact) if is_wgmma => {
            vec![one_of(&["stages=2", "stages=3"])]
        }
        (Benchmark::Attention { .. }, Precision::Exact) => vec![one_of(&["keys=32", "keys=64"])],
        (Benchmark::Attention { .. }, Precision::Fast) if is_wgmma => {
            vec![
                one_of(&["groups=2", "groups=3"]),
                one_of(&["attention=bf16"]),
            ]
        }
        (Benchmark::Attention { .. }, Precision::Fast) => vec![one_of(&["attention=bf16"])],
        (Benchmark::Conv { .. }, _) => Vec::new(),
    }
}

/// Whether two benchmarks are tuned by the same settings.
fn share_settings(a: Benchmark, b: Benchmark) -> bool {
    let aspect = |benchmark| match benchmark {
        Benchmark::Matmul {
            outputs, inputs, ..
        } => Some(Aspect::of(outputs, inputs)),
        Benchmark::Attention { .. } | Benchmark::Conv { .. } => None,
    };
    aspect(a) == aspect(b)
}
