//! Which kernels some settings can run, the problem that each must solve, and what stands in for one that cannot.

use crate::Precision;
use crate::cuda_plan::attention::{int8_module, mma_module, wgmma_module};
use crate::cuda_plan::catalog::Module;
use crate::cuda_plan::gemm::{self, linear_modules};
use crate::cuda_plan::layout::Operand;
use crate::cuda_plan::linear::operand;
use crate::cuda_plan::settings::{Generation, Settings};
use crate::gpu::layout::ROTATION;
use crate::gpu_setup::candidate;
use crate::gpu_setup::problems::Problem;

/// On four multiprocessors, each persistent block takes several tiles, and the last wave is split.
const EVERY_PATH: &str = "multiprocessors=4,split=1,clusters=1";

/// A [`candidate::Check`], and the module that it is of.
pub struct Check {
    pub name: String,
    pub module: &'static Module,
    problem: Problem,
    precision: Precision,
    overrides: String,
    fallback: Option<String>,
}

impl From<Check> for candidate::Check {
    fn from(check: Check) -> Self {
        Self {
            name: check.name,
            problem: check.problem,
            precision: check.precision,
            overrides: format!("{EVERY_PATH},{}", check.overrides),
            fallback: check.fallback,
        }
    }
}

impl Check {
    fn new(module: &'static Module, problem: Problem) -> Self {
        Self {
            name: format!("{module} for sm_{}", module.architecture),
            module,
            problem,
            precision: Precision::Exact,
            overrides: String::new(),
            fallback: module
                .source
                .ends_with("wgmma")
                .then(|| "kernels=mma".into()),
        }
    }

    fn fast(self) -> Self {
        Self {
            precision: Precision::Fast,
            ..self
        }
    }

    /// Tells two checks of one module apart.
    fn named(self, what: &str) -> Self {
        Self {
            name: format!("{}, {what}", self.name),
            ..self
        }
    }

    fn or_else(self, fallback: Option<&str>) -> Self {
        Self {
            fallback: self.fallback.or(fallback.map(String::from)),
            ..self
        }
    }
}

fn matmul_checks(settings: &Settings, operand: Operand) -> impl Iterator<Item = Check> {
    linear_modules(settings, operand)
        .into_iter()
        .map(move |module| {
            let mut check = Check::new(module, Problem::Matmul);
            if operand == Operand::Int8 {
                check = check.fast();
            }
            if module.source == "gemm_mma" {
                let name = operand.name();
                let tiling = &module.variant[name.len() + 1..];
                check.overrides = format!("tiling={tiling}");
                if operand == Operand::Bf16 {
                    check.overrides += ",sums=f32";
                }
                check.fallback = (tiling != "128x128").then(|| format!("tiling.{name}=128x128"));
            }
            check.or_else(match operand {
                Operand::Bf16 => None,
                Operand::F16 => Some("sums=f32"),
                Operand::Int8 => Some("matmul=exact"),
            })
        })
}

fn attention_checks(settings: &Settings) -> Vec<Check> {
    let mut checks = Vec::new();
    for head_size in [64, 128, 256, 384] {
        let masked = mma_module(settings, head_size, true);
        checks.push(Check::new(
            masked,
            Problem::Attention {
                head_size,
                masked: true,
            },
        ));
    }
    for head_size in [128, 256] {
        let problem = Problem::Attention {
            head_size,
            masked: false,
        };
        if let Some(module) = wgmma_module(settings, head_size) {
            checks.push(Check::new(module, problem));
        }
    }
    // Hopper runs this one too, on short sequences.
    let plain = Problem::Attention {
        head_size: 128,
        masked: false,
    };
    let mut unmasked = Check::new(mma_module(settings, 128, false), plain).named("unmasked");
    unmasked.overrides = "kernels=mma".into();
    checks.push(unmasked.or_else((settings.mma_keys != 32).then_some("keys=32")));
    if settings.int8_attention {
        checks.push(
            Check::new(int8_module(settings), plain)
                .fast()
                .or_else(Some("attention=bf16")),
        );
    }
    checks
}

/// Each check relies only on kernels that the ones before it have covered, and on the decoder of F16.
pub fn checks(settings: &Settings) -> Vec<Check> {
    let pointwise = settings.module("pointwise", "");
    let exact = settings.exact_operand();
    let fast = operand(settings, Precision::Fast, ROTATION);
    let mut checks = vec![Check::new(pointwise, Problem::Elementwise).named("and the norms")];
    checks.extend(matmul_checks(settings, Operand::Bf16));
    if exact != Operand::Bf16 {
        checks.extend(matmul_checks(settings, exact));
    }
    if settings.int8_matmul {
        checks.extend(matmul_checks(settings, Operand::Int8));
    }
    checks.push(Check::new(pointwise, Problem::Adapters).named("adapters"));

    let mut conv = Check::new(settings.module("gemm_mma", "conv"), Problem::Conv);
    conv.overrides = "kernels=mma".into();
    checks.push(conv);
    if settings.generation == Generation::Wgmma {
        let tall = gemm::wgmma_module(settings, Operand::Bf16, true);
        checks.push(Check::new(tall, Problem::Conv));
    }

    checks.extend(attention_checks(settings));
    for (problem, variant) in Problem::of_decoders() {
        let check = Check::new(settings.module("packed", variant), problem);
        let operands = format!("to {} and {}", exact.name(), fast.name());
        let check = check.fast().named(&operands);
        let check = check.or_else((exact == Operand::F16).then_some("sums=f32"));
        checks.push(check.or_else(settings.int8_matmul.then_some("matmul=exact")));
    }
    checks
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::cuda_plan::card::Card;
    use crate::cuda_plan::catalog::MODULES;
    use crate::cuda_plan::usual::usual_modules;

    fn on_every_card(test: impl Fn(Settings)) {
        for capability in [75, 80, 86, 89, 90, 100, 120] {
            for name in ["GeForce", "Tesla"] {
                test(Settings::new(Card {
                    name: name.into(),
                    capability,
                    shared_bytes: 228 << 10,
                    ..Card::typical()
                }));
            }
        }
    }

    #[test]
    fn every_kernel_with_a_tiling_has_a_check_of_its_own() {
        on_every_card(|settings| {
            let checks = checks(&settings);
            let names: HashSet<_> = checks.iter().map(|check| &check.name).collect();
            assert_eq!(names.len(), checks.len());
            let modules = usual_modules(&settings, Precision::Fast).into_iter();
            for module in modules.filter(|module| module.tiling.shared_bytes > 0) {
                assert!(
                    checks.iter().any(|check| check.module == module),
                    "{module}"
                );
            }
        });
    }

    #[test]
    fn every_decoder_has_a_check() {
        on_every_card(|settings| {
            let checks = checks(&settings);
            for module in MODULES.iter().filter(|module| module.source == "packed") {
                let module = settings.module(module.source, module.variant);
                assert!(
                    checks.iter().any(|check| check.module == module),
                    "{module}"
                );
            }
        });
    }

    #[test]
    fn a_fallback_avoids_the_check_that_failed() {
        on_every_card(|settings| {
            for check in checks(&settings) {
                let Some(fallback) = &check.fallback else {
                    continue;
                };
                let after = checks(&settings.with(fallback).unwrap());
                assert!(
                    after.iter().all(|other| other.name != check.name),
                    "{}",
                    check.name
                );
            }
        });
    }
}
