//! The problems that an adapter's kernels must solve, and the settings that the tuner tries.

use super::plan::settings::{Operand, Settings, Tile};
use crate::gpu_setup::candidate::Check;
use crate::gpu_setup::problems::Problem;
use crate::{Benchmark, Precision};

/// The name of a check says all that chooses its kernels, so that its fallback leads to another name.
fn check(settings: &Settings, what: &str, problem: Problem, fallback: Option<&str>) -> Check {
    let has_subgroups = settings.subgroups.is_some();
    Check {
        name: format!(
            "{what} {} subgroups",
            if has_subgroups { "with" } else { "without" }
        ),
        problem,
        precision: Precision::Exact,
        overrides: String::new(),
        fallback: fallback
            .or(has_subgroups.then_some("subgroups=0"))
            .map(String::from),
    }
}

fn gemm_checks(settings: &Settings, operand: Operand) -> Vec<Check> {
    let tile = settings.large_tile(operand);
    let small_tile = format!("tile.f32={}", Tile::SMALL);
    let (overrides, fallback) = match operand {
        Operand::F32 => (
            "matmul=f32",
            (tile != Tile::SMALL).then_some(small_tile.as_str()),
        ),
        Operand::F16 => ("", Some("matmul=f32")),
        Operand::Int8 => ("", Some("fast=exact")),
    };
    let of = |kernel: &str, problem| Check {
        overrides: overrides.into(),
        precision: if operand == Operand::Int8 {
            Precision::Fast
        } else {
            Precision::Exact
        },
        ..check(
            settings,
            &format!("{kernel} in {} {tile}", operand.name()),
            problem,
            fallback,
        )
    };
    let mut checks = vec![
        of("matmul", Problem::Matmul),
        of("matmul of wide rows", Problem::WideRows),
    ];
    // This one also takes several panels and dispatches.
    checks[1].overrides += ",panel=128,submit=0.01";
    checks.extend((operand != Operand::Int8).then(|| of("conv", Problem::Conv)));
    checks
}

/// Each relies only on kernels that the ones before it have covered, and on the decoder of F16.
pub fn checks(settings: &Settings) -> Vec<Check> {
    let mut checks = vec![check(
        settings,
        "map and the norms",
        Problem::Elementwise,
        None,
    )];
    checks.extend(gemm_checks(settings, Operand::F32));
    if settings.cooperative_matmul {
        checks.extend(gemm_checks(settings, Operand::F16));
    }
    if settings.int8_matmul {
        checks.extend(gemm_checks(settings, Operand::Int8));
    }
    checks.push(check(settings, "adapters", Problem::Adapters, None));

    let queries = settings.own_queries;
    for head_size in [64, 384] {
        let what = format!("attention in f32 for heads of {head_size} by {queries} queries");
        let problem = Problem::Attention {
            head_size,
            masked: true,
        };
        checks.push(check(
            settings,
            &what,
            problem,
            (queries != 2).then_some("queries=2"),
        ));
    }
    for head_size in [64, 128]
        .into_iter()
        .filter(|_| settings.cooperative_attention)
    {
        let what = format!("attention in f16 for heads of {head_size}");
        let problem = Problem::Attention {
            head_size,
            masked: false,
        };
        checks.push(check(settings, &what, problem, Some("attention=f32")));
        let rising = Problem::RisingScores { head_size };
        checks.push(check(
            settings,
            &format!("{what} and rising scores"),
            rising,
            Some("attention=f32"),
        ));
    }

    let [exact, fast] = [Precision::Exact, Precision::Fast]
        .map(|precision| settings.operand(precision, usize::MAX, 1));
    let fallback = match (exact, fast) {
        (_, Operand::Int8) => Some("fast=exact"),
        (Operand::F16, _) => Some("matmul=f32"),
        _ => None,
    };
    for (problem, decoder) in Problem::of_decoders() {
        let what = format!(
            "decoder of {decoder} to {} and {}",
            exact.name(),
            fast.name()
        );
        checks.push(Check {
            precision: Precision::Fast,
            ..check(settings, &what, problem, fallback)
        });
    }
    checks
}

/// One tile serves every shape, so only the first matmul is timed. Attention is the same in both precisions.
pub fn choices(
    settings: &Settings,
    benchmark: Benchmark,
    precision: Precision,
    is_first: bool,
) -> Vec<Vec<String>> {
    let tiles = |operand: Operand, with: &str| {
        let tile = |tile| format!("{with},tile.{}={tile}", operand.name());
        Vec::from_iter(operand.tiles().iter().map(tile))
    };
    let one_of = match (benchmark, precision) {
        (Benchmark::Matmul { .. }, Precision::Exact) if is_first => [
            tiles(Operand::F32, "matmul=f32"),
            tiles(Operand::F16, "matmul=f16"),
        ]
        .concat(),
        (Benchmark::Matmul { .. }, Precision::Fast) if is_first => {
            [tiles(Operand::Int8, "fast=int8"), vec!["fast=exact".into()]].concat()
        }
        (Benchmark::Attention { .. }, Precision::Exact) => [
            "attention=f32,queries=2",
            "attention=f32,queries=4",
            "attention=f16",
        ]
        .map(String::from)
        .into(),
        _ => Vec::new(),
    };
    vec![
        one_of
            .into_iter()
            .filter(|setting| settings.with(setting).is_ok())
            .collect(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wgpu::plan::card::Card;

    #[test]
    fn every_fallback_avoids_the_check_that_failed() {
        let cooperative = Card {
            fragment_side: Some(16),
            ..Card::typical()
        };
        for card in [Card::typical(), cooperative] {
            let settings = Settings::new(card).with("fast=int8").unwrap();
            let all = checks(&settings);
            for check in &all {
                assert_eq!(
                    all.iter().filter(|other| other.name == check.name).count(),
                    1
                );
                let after = checks(&settings.with(check.fallback.as_ref().unwrap()).unwrap());
                assert!(
                    after.iter().all(|other| other.name != check.name),
                    "{}",
                    check.name
                );
            }
        }
    }
}
