//! The ancestral Euler sampler, by ComfyUI's rule for flow models: each step goes below its sigma,
//! and fresh noise brings it back up.

use ggml_kernels::{Backend, Element, Tensor};

use super::step::{Solver, Step};
use crate::Result;

pub(super) struct EulerAncestral;

impl<B: Backend> Solver<B> for EulerAncestral {
    fn advance(
        &mut self,
        step: &Step<'_, B>,
        latent: &mut Tensor<B>,
        velocity: Tensor<B>,
    ) -> Result<()> {
        let backend = step.backend;
        let (sigma, next) = step.ends();
        if next == 0.0 {
            return step.euler(latent, &velocity);
        }
        let weights = Weights::new(sigma.into(), next.into());
        backend.add(&velocity, weights.lower_sigma - sigma, &mut *latent)?;
        drop(velocity);

        *latent = backend.convert(&*latent, weights.latent, Element::F32)?;
        let noise = (step.draw_noise)()?;
        let noise = backend.upload(&noise, latent.rows(), latent.cols(), Element::F32)?;
        Ok(backend.add(&noise, weights.noise, latent)?)
    }
}

struct Weights {
    /// Where the Euler step ends.
    lower_sigma: f32,
    /// Scales the picture in the latent from its share there to its share at the next sigma.
    latent: f32,
    /// Makes up the variance that the noise in the latent then lacks.
    noise: f32,
}

impl Weights {
    fn new(sigma: f64, next: f64) -> Self {
        let lower_sigma = next * next / sigma;
        // Rounding can leave both ends of a step at 1, where there is no picture to scale.
        let latent = if lower_sigma < 1.0 {
            (1.0 - next) / (1.0 - lower_sigma)
        } else {
            1.0
        };
        let lacking = next.powi(2) - (latent * lower_sigma).powi(2);
        Self {
            lower_sigma: lower_sigma as f32,
            latent: latent as f32,
            noise: lacking.max(0.0).sqrt() as f32,
        }
    }
}
