//! Diffusion transformers: from a noisy latent, a sigma and a prompt to a velocity.

mod ernie_image;
mod flux1;
mod flux2;
mod flux3;
mod flux_blocks;
mod flux_layout;
mod ideogram4;
mod joint;
mod krea2;
mod pair;
mod qwen_image21;
mod sandwich;
mod wan;
mod z_image;

pub use ernie_image::ErnieImage;
pub use flux1::Flux1;
pub use flux2::Flux2;
pub use flux3::Flux3;
pub use ideogram4::Ideogram4;
pub use joint::JointBatch;
pub use krea2::Krea2;
pub use pair::Pair;
pub use qwen_image21::QwenImage21;
pub use wan::Wan;
pub use z_image::ZImage;

use ggml_kernels::{Backend, Element, Tensor, View};

use crate::error::require;
use crate::{Grid, Result};

/// A diffusion transformer with its weights on a backend.
pub trait Transformer<B: Backend>: Send + Sync {
    /// The channels of one latent token.
    fn channels(&self) -> usize;

    /// The latent pixels along each side of one token.
    fn patch_size(&self) -> usize {
        2
    }

    /// The channels of one token of a [`Prompt`].
    fn text_width(&self) -> usize;

    /// Whether it was bound with a ControlNet, and so takes [`Conditioning::control`].
    fn takes_control(&self) -> bool {
        false
    }

    /// Whether it edits, and so takes [`Conditioning::references`].
    fn takes_references(&self) -> bool {
        false
    }

    /// Whether [`Conditioning::grid`] may have more than one frame.
    fn makes_video(&self) -> bool {
        false
    }

    /// The channels that a token has on its way in beside its own: [`Conditioning::extra_channels`].
    fn extra_channels(&self) -> usize {
        0
    }

    /// Computes what every step of an image shares: the projected or refined text, and the rotary
    /// tables.
    fn prepare<'a>(
        &'a self,
        backend: &'a B,
        conditioning: &Conditioning<'_, B>,
    ) -> Result<Box<dyn Denoiser<B> + 'a>>;
}

/// A [`Transformer`] that is prepared for one image.
pub trait Denoiser<B: Backend> {
    /// The derivative of `latent`, `[tokens, channels]`, with respect to `sigma`, which runs from 1
    /// for noise to 0.
    ///
    /// The result is F32, `[prompts · tokens, channels]`: one velocity for each prompt, in their
    /// order. Where it pays, the prompts run as one batch, so that each weight is decoded once for
    /// all of them. Nothing waits for the device.
    fn velocity(&self, latent: View<'_, B>, sigma: f32) -> Result<Tensor<B>>;

    /// The velocity with which to step from `sigma` to `next`.
    ///
    /// A flow map was distilled to give the mean over that whole step, which only an Euler step may
    /// follow. Any other model gives [`Self::velocity`].
    fn mean_velocity(&self, latent: View<'_, B>, sigma: f32, _next: f32) -> Result<Tensor<B>> {
        self.velocity(latent, sigma)
    }
}

/// The [`Denoiser`] whose velocity is `velocity(latent, sigma)`. The closure holds what was
/// prepared.
pub fn denoiser<'a, B: Backend>(
    velocity: impl Fn(View<'_, B>, f32) -> Result<Tensor<B>> + 'a,
) -> Box<dyn Denoiser<B> + 'a> {
    Box::new(Closure(velocity))
}

struct Closure<F>(F);

impl<B: Backend, F: Fn(View<'_, B>, f32) -> Result<Tensor<B>>> Denoiser<B> for Closure<F> {
    fn velocity(&self, latent: View<'_, B>, sigma: f32) -> Result<Tensor<B>> {
        (self.0)(latent, sigma)
    }
}

/// What an image's steps have in common.
#[non_exhaustive]
pub struct Conditioning<'a, B: Backend> {
    /// The latent's extent, in tokens. A model that makes no video refuses more than one frame.
    pub grid: Grid,
    /// One prompt, or the two of classifier-free guidance.
    pub prompts: Vec<Prompt<'a, B>>,
    /// The guidance scale, for a model that takes it as an input.
    pub guidance: Option<f32>,
    /// The control image, for a model that was bound with a ControlNet. Any other model refuses it.
    pub control: Option<Control<'a, B>>,
    /// The pictures to edit from, in their order. Every prompt gets all of them.
    pub references: Vec<Reference<'a, B>>,
    /// What each token has beside the latent at every step, for a model that takes it: a video's
    /// given frames and their mask. One row a token, in the latent's own order.
    pub extra_channels: Option<View<'a, B>>,
    /// How many of a video's first latent frames have no noise. Their timestep and their velocity
    /// are 0.
    pub clean_frames: usize,
}

impl<'a, B: Backend> Conditioning<'a, B> {
    /// With no embedded guidance and no pictures.
    pub fn new(grid: Grid, prompts: Vec<Prompt<'a, B>>) -> Self {
        Self {
            grid,
            prompts,
            guidance: None,
            control: None,
            references: Vec::new(),
            extra_channels: None,
            clean_frames: 0,
        }
    }

    /// The same with other prompts.
    pub fn with_prompts(&self, prompts: &[Prompt<'a, B>]) -> Self {
        let prompts = prompts.iter().map(|prompt| Prompt { ..*prompt }).collect();
        Self {
            prompts,
            control: self.control.as_ref().map(|control| Control { ..*control }),
            references: self
                .references
                .iter()
                .map(|it| Reference { ..*it })
                .collect(),
            ..*self
        }
    }

    /// Refuses a grid or a picture that `model` cannot take.
    pub fn check(&self, model: &dyn Transformer<B>) -> Result<()> {
        let frames = self.grid.frames;
        require!(self.grid.tokens() > 0, "the latent has no tokens");
        require!(
            frames == 1 || model.makes_video(),
            "this transformer takes one frame, not {frames}"
        );
        require!(
            self.control.is_none() || model.takes_control(),
            "a control image needs a ControlNet"
        );
        require!(
            self.references.is_empty() || model.takes_references(),
            "this transformer takes no references"
        );
        require!(
            self.clean_frames < frames,
            "all {frames} frames are clean, so there is nothing to make"
        );
        let taken = [self.grid.tokens(), model.extra_channels()];
        let given = match self.extra_channels {
            Some(extra) => [extra.rows(), extra.cols()],
            None => [self.grid.tokens(), 0],
        };
        require!(
            given == taken,
            "the extra channels are {given:?}, and this transformer takes {taken:?}"
        );
        let channels = model.channels();
        for Reference { latent, grid } in &self.references {
            let tokens = grid.height * grid.width;
            require!(
                tokens > 0 && grid.frames == 1,
                "a reference is one frame with some tokens"
            );
            require!(
                latent.rows() == tokens && latent.cols() == channels,
                "a reference is {latent:?}, not [{tokens}, {channels}]"
            );
        }
        Ok(())
    }

    /// Applies `embed` to each prompt's tokens, as activations, once they and the rest are known to
    /// fit `model`.
    pub fn embed_prompts(
        &self,
        b: &B,
        model: &dyn Transformer<B>,
        embed: impl Fn(Tensor<B>) -> Result<Tensor<B>>,
    ) -> Result<Vec<Tensor<B>>> {
        self.check(model)?;
        require!(
            !self.prompts.is_empty(),
            "the transformer needs at least one prompt"
        );
        let width = model.text_width();
        let mut texts = Vec::new();
        for prompt in &self.prompts {
            let channels = prompt.tokens.cols();
            require!(prompt.tokens.rows() > 0, "a prompt has no tokens");
            require!(
                channels == width,
                "the text encoder gives {channels} channels, not {width}"
            );
            let tokens = b.convert(prompt.tokens, 1.0, Element::Activation)?;
            texts.push(embed(tokens)?);
        }
        Ok(texts)
    }
}

/// A prompt, as the text encoders gave it.
#[non_exhaustive]
pub struct Prompt<'a, B: Backend> {
    /// `[tokens, text_width]`, without masked padding.
    pub tokens: View<'a, B>,
    /// One row for the whole prompt, for a model that takes one.
    pub pooled: Option<View<'a, B>>,
    /// For a model that reads its references inside the prompt, the number of tokens before each.
    pub picture_places: &'a [usize],
}

impl<'a, B: Backend> Prompt<'a, B> {
    /// With no pooled embedding and no pictures.
    pub fn new(tokens: impl Into<View<'a, B>>) -> Self {
        Self {
            tokens: tokens.into(),
            pooled: None,
            picture_places: &[],
        }
    }
}

/// What a ControlNet is to follow.
#[non_exhaustive]
pub struct Control<'a, B: Backend> {
    /// One row for each token of the latent, in the latent's own order and normalization.
    ///
    /// Each pixel has the control image's channels. For inpainting they are followed by one that is
    /// 1 where the image is kept, and by the masked image's.
    pub latent: View<'a, B>,
    /// What the hints are multiplied by.
    pub scale: f32,
}

impl<'a, B: Backend> Control<'a, B> {
    /// See the fields.
    pub fn new(latent: impl Into<View<'a, B>>, scale: f32) -> Self {
        Self {
            latent: latent.into(),
            scale,
        }
    }
}

/// A picture that is edited from.
#[non_exhaustive]
pub struct Reference<'a, B: Backend> {
    /// `[tokens, channels]`, with no noise, in the latent's own order and normalization.
    pub latent: View<'a, B>,
    /// Its own extent, in tokens.
    pub grid: Grid,
}

impl<'a, B: Backend> Reference<'a, B> {
    /// See the fields.
    pub fn new(latent: impl Into<View<'a, B>>, grid: Grid) -> Self {
        Self {
            latent: latent.into(),
            grid,
        }
    }
}

/// `latent` as activations, once it is known to be `tokens` of `model`'s channels.
pub fn latent_tokens<B: Backend>(
    b: &B,
    model: &dyn Transformer<B>,
    latent: View<B>,
    tokens: usize,
) -> Result<Tensor<B>> {
    let channels = model.channels();
    require!(
        latent.rows() == tokens && latent.cols() == channels,
        "the latent is {latent:?}, not [{tokens}, {channels}]"
    );
    Ok(b.convert(latent, 1.0, Element::Activation)?)
}
