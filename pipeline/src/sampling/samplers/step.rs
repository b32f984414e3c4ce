//! One step, as every sampler sees it.

use ggml_kernels::{Backend, Element, Tensor};

use crate::Result;

/// A sampler during one image. Whatever it keeps between steps stays on the device.
pub(crate) trait Solver<B: Backend> {
    /// Moves `latent` through `step`. `velocity` is the guided one at its start.
    fn advance(
        &mut self,
        step: &Step<'_, B>,
        latent: &mut Tensor<B>,
        velocity: Tensor<B>,
    ) -> Result<()>;
}

/// Runs the model, with guidance, on a latent at a sigma.
pub(crate) type Flow<'a, B> = &'a dyn Fn(&Tensor<B>, f32) -> Result<Tensor<B>>;

/// The step from `sigmas[index]` to the next one.
pub(crate) struct Step<'a, B: Backend> {
    pub backend: &'a B,
    /// The whole run's.
    pub sigmas: &'a [f32],
    pub index: usize,
    pub velocity_at: Flow<'a, B>,
    /// Continues the seed's stream of noise by one latent, `[tokens, channels]`.
    pub draw_noise: &'a dyn Fn() -> Result<Vec<f32>>,
}

impl<B: Backend> Step<'_, B> {
    /// Its first sigma and its last.
    pub fn ends(&self) -> (f32, f32) {
        (self.sigmas[self.index], self.sigmas[self.index + 1])
    }

    /// Where `velocity` would take `latent` by sigma 0: the model's estimate of the clean latent.
    pub fn clean(&self, latent: &Tensor<B>, velocity: &Tensor<B>) -> Result<Tensor<B>> {
        let (sigma, _) = self.ends();
        let mut clean = self.backend.convert(velocity, -sigma, Element::F32)?;
        self.backend.add(latent, 1.0, &mut clean)?;
        Ok(clean)
    }

    /// Moves `latent` along `velocity` to the end of the step.
    pub fn euler(&self, latent: &mut Tensor<B>, velocity: &Tensor<B>) -> Result<()> {
        let (sigma, next) = self.ends();
        Ok(self.backend.add(velocity, next - sigma, latent)?)
    }
}
