//! From noise and encoded pictures to what the steps start with. It is all on the host.

use std::sync::Arc;

use dit_models::Grid;
use ggml_kernels::Cancel;

use super::encode_image::Posterior;
use crate::Result;
use crate::families::Recipe;
use crate::families::pictures::{Canvas, EncodedImages, Encoding, ImageInput, Source};
use crate::request::PictureRole;
use crate::sampling::inpaint::InpaintLatents;
use crate::sampling::latent::LatentSpace;
use crate::sampling::noise::Noise;

/// One of a family's image inputs, once it has been through the VAE if it goes there.
pub(crate) enum PreparedImage<'a> {
    Posterior(Arc<Posterior>),
    /// For each latent pixel, whether it is repainted.
    Mask(&'a [bool]),
    /// For a plan.
    Zeros,
}

/// Each part is one row a token.
pub(crate) struct Start {
    pub latent: Vec<f32>,
    pub inpaint: Option<InpaintLatents>,
    /// What a ControlNet follows.
    pub control: Option<Vec<f32>>,
    pub references: Vec<ReferenceLatent>,
    /// The rest of the stream that gave the latent its noise.
    pub noise: Noise,
    /// What the transformer takes beside the latent.
    pub extra_channels: Option<Vec<f32>>,
    /// How many of the first latent frames are given, and have no noise.
    pub clean_frames: usize,
    /// For what the steps do on the host.
    pub cancel: Cancel,
}

/// A reference's clean latent.
pub(crate) struct ReferenceLatent {
    /// `[tokens, channels]`
    pub values: Vec<f32>,
    pub grid: Grid,
}

impl Start {
    /// The start of steps from `sigma`. `images` follow [`Recipe::image_inputs`].
    pub fn new(
        recipe: &dyn Recipe,
        space: &LatentSpace,
        canvas: &Canvas,
        images: &[(ImageInput, PreparedImage<'_>)],
        mut noise: Noise,
        sigma: f32,
        cancel: &Cancel,
    ) -> Result<Self> {
        // diffusers draws the pictures' latents first, and then the noise.
        let mut encoded = EncodedImages::default();
        let mut references = Vec::new();
        for (input, image) in images {
            let values = image.to_tokens(input, recipe, space, &mut noise, cancel)?;
            if let Source::Picture(PictureRole::Reference(_)) = input.source {
                let grid = input.grid(space);
                references.push(ReferenceLatent { values, grid });
            } else {
                encoded.insert(input.source, values);
            }
        }
        let conditioning = recipe.condition(&encoded, canvas, space);
        let mut start = Self {
            latent: noise.draw_latent(space, canvas.grid, cancel)?,
            noise,
            inpaint: None,
            control: conditioning.control,
            references,
            extra_channels: conditioning.extra_channels,
            clean_frames: 0,
            cancel: cancel.clone(),
        };
        if let Some(clean) = conditioning.start {
            start.mix_in(&clean, conditioning.repainted, sigma);
        }
        if let Some(clean) = conditioning.first_frame {
            start.hold_first_frame(&clean);
        }
        Ok(start)
    }

    /// Starts from `clean` under the noise of `sigma`, and keeps what is not `repainted`.
    fn mix_in(&mut self, clean: &[f32], repainted: Option<Vec<f32>>, sigma: f32) {
        let noise = &self.latent;
        self.inpaint = repainted.map(|repainted| InpaintLatents::new(repainted, clean, noise));
        for (value, clean) in self.latent.iter_mut().zip(clean) {
            *value = sigma * *value + (1.0 - sigma) * clean;
        }
    }

    /// Makes the first frame `clean` at every step. That is inpainting, with the picture itself in
    /// the place of the noise.
    fn hold_first_frame(&mut self, clean: &[f32]) {
        self.latent[..clean.len()].copy_from_slice(clean);
        let mut repainted = vec![1.0; self.latent.len()];
        repainted[..clean.len()].fill(0.0);
        self.inpaint = Some(InpaintLatents::new(repainted, &self.latent, &self.latent));
        self.clean_frames = 1;
    }
}

impl PreparedImage<'_> {
    fn to_tokens(
        &self,
        input: &ImageInput,
        recipe: &dyn Recipe,
        space: &LatentSpace,
        noise: &mut Noise,
        cancel: &Cancel,
    ) -> Result<Vec<f32>> {
        let grid = input.grid(space);
        let posterior = match self {
            Self::Posterior(posterior) => posterior,
            Self::Mask(repainted) => {
                return space.gather(grid, cancel, |place| f32::from(repainted[place.pixel]));
            }
            Self::Zeros => return Ok(vec![0.0; grid.tokens() * space.token_channels()]),
        };
        let statistics = recipe.statistics(&posterior.statistics);
        if input.encoding != Encoding::Sample || !posterior.is_variational {
            return space.normalized(grid, &statistics, cancel, |place| posterior.mean(place));
        }

        // [channels, latent pixels]
        let plane = space.pixel_grid(grid).tokens();
        let drawn = noise.draw_until(space.channels * plane, cancel)?;
        space.normalized(grid, &statistics, cancel, |place| {
            posterior.mean(place)
                + posterior.std(place) * drawn[place.channel * plane + place.pixel]
        })
    }
}
