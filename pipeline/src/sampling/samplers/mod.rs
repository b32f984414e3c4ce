//! The ways to follow a velocity from one sigma to the next.

mod ancestral;
mod dpm;
mod euler;
mod heun;
mod step;
mod unipc;

use ggml_kernels::Backend;

use crate::Sampler;
pub(crate) use step::{Solver, Step};

impl Sampler {
    /// A solver for one image.
    pub(crate) fn solver<B: Backend>(self) -> Box<dyn Solver<B>> {
        match self {
            Self::Euler => Box::new(euler::Euler),
            Self::EulerAncestral => Box::new(ancestral::EulerAncestral),
            Self::Heun => Box::new(heun::Heun),
            Self::DpmPlusPlus2M => Box::new(dpm::DpmPlusPlus2M::default()),
            Self::UniPc => Box::new(unipc::UniPc::default()),
        }
    }

    /// The length of a run that holds as much memory as any longer one.
    pub(crate) fn steps_to_peak(self) -> usize {
        match self {
            Self::Euler | Self::Heun => 2,
            // Its last step adds no noise.
            Self::EulerAncestral => 3,
            Self::DpmPlusPlus2M | Self::UniPc => 4,
        }
    }
}

#[cfg(test)]
mod tests {
    use ggml_kernels::{Cpu, Element};

    use super::step::Flow;
    use super::*;

    /// The error after `steps` on the flow of normal data with deviation 0.5, where `x` keeps its
    /// share of the spread.
    fn error(sampler: Sampler, steps: usize) -> f32 {
        let backend = &Cpu::with_threads(1).unwrap();
        let spread = |sigma: f32| (0.5 * (1.0 - sigma)).hypot(sigma);
        let rate = |sigma: f32| (sigma - 0.25 * (1.0 - sigma)) / spread(sigma).powi(2);
        let velocity_at: Flow<Cpu> =
            &|x, sigma| Ok(backend.convert(x, rate(sigma), Element::F32)?);
        let sigmas: &[f32] = &(0..=steps)
            .map(|step| 0.9 - 0.5 * step as f32 / steps as f32)
            .collect::<Vec<_>>();

        let mut x = backend.upload(&[spread(0.9)], 1, 1, Element::F32).unwrap();
        let mut solver = sampler.solver();
        for index in 0..steps {
            let velocity = velocity_at(&x, sigmas[index]).unwrap();
            solver
                .advance(
                    &Step {
                        backend,
                        sigmas,
                        index,
                        velocity_at,
                        draw_noise: &|| Ok(Vec::new()),
                    },
                    &mut x,
                    velocity,
                )
                .unwrap();
        }
        (backend.download(&x).unwrap()[0] - spread(0.4)).abs()
    }

    #[test]
    fn each_sampler_converges_at_its_order() {
        for (sampler, order) in [
            (Sampler::Euler, 1.0),
            (Sampler::Heun, 2.0),
            (Sampler::DpmPlusPlus2M, 2.0),
        ] {
            let measured = (error(sampler, 16) / error(sampler, 32)).log2();
            assert!(
                (measured - order).abs() < 0.25,
                "{sampler} has the order {measured}"
            );
        }
    }

    #[test]
    fn the_corrector_takes_unipc_to_the_third_order() {
        let measured = (error(Sampler::UniPc, 16) / error(Sampler::UniPc, 32)).log2();
        assert_eq!(measured.round(), 3.0, "{measured}");
    }

    #[test]
    fn names_go_both_ways() {
        Sampler::names()
            .for_each(|name| assert_eq!(name.parse::<Sampler>().unwrap().to_string(), name));
    }

    #[test]
    fn other_programs_names_are_understood() {
        for (name, sampler) in [
            ("euler_ancestral", Sampler::EulerAncestral),
            ("euler_a", Sampler::EulerAncestral),
            ("Euler a", Sampler::EulerAncestral),
            ("dpmpp_2m", Sampler::DpmPlusPlus2M),
            ("DPM++ 2M", Sampler::DpmPlusPlus2M),
            ("uni_pc", Sampler::UniPc),
            ("uni_pc_bh2", Sampler::UniPc),
        ] {
            assert_eq!(name.parse::<Sampler>().unwrap(), sampler);
        }
        assert!("dpmpp_2m_sde".parse::<Sampler>().is_err());
    }
}
