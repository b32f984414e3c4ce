//! A cheap picture of an unfinished latent: it is shrunk, and then decoded by the model's own VAE.
//!
//! That costs a few per cent of a step, needs no table of colours for each family, and suits a
//! retrained VAE too. A tiny autoencoder is cheap enough to decode the latent as it is.

use dit_models::Grid;
use dit_models::autoencoders::{Autoencoder, LatentStatistics};
use ggml_kernels::{Backend, Cancel};

use super::decode;
use crate::families::pictures::Canvas;
use crate::load::Model;
use crate::media::alpha;
use crate::request::PictureRole;
use crate::sampling::latent::LatentSpace;
use crate::{Preview, Result};

/// The latent is shrunk by a whole factor from 2 up, to at most this many latent pixels a side.
const MAX_SIDE: usize = 32;
/// The same for a tiny autoencoder, from 1 up.
const MAX_TINY_SIDE: usize = 128;

/// A decoder that stays beside the transformer for one image. It is a part of that stage's plan.
pub(crate) struct Previewer<B: Backend> {
    backend: B,
    vae: Box<dyn Autoencoder<B>>,
    space: LatentSpace,
    statistics: LatentStatistics,
    /// One frame, in tokens.
    frame: Grid,
    /// The latent frames that are decoded. The last frame that they give is shown.
    decoded_frames: Vec<usize>,
    /// How many times smaller the latent is made.
    shrinking: usize,
}

impl<B: Backend> Previewer<B> {
    pub fn new(backend: &B, model: &Model, canvas: &Canvas) -> Result<Self> {
        let grid = canvas.grid;
        let source = model.preview_vae.as_ref().unwrap_or(&model.vae);
        let vae = source.decoder(backend)?.model;
        let side = grid.height.max(grid.width) * model.space.patch;
        let shrinking = if source.is_tiny() {
            side.div_ceil(MAX_TINY_SIDE)
        } else {
            side.div_ceil(MAX_SIDE).max(2)
        };
        // A given first frame says nothing of the video, so the middle one is shown. It is decoded
        // after the first, since a video's VAE takes its first latent frame for a still.
        let mut decoded_frames = vec![0];
        if canvas.has(PictureRole::FirstFrame) {
            decoded_frames.push(grid.frames / 2);
        }
        Ok(Self {
            backend: backend.clone(),
            space: model.space,
            statistics: model.recipe().statistics(vae.statistics()),
            frame: Grid::image(grid.height, grid.width),
            decoded_frames,
            shrinking,
            vae,
        })
    }

    /// The preview of the model's estimate of the `clean` latent, `[tokens, channels]`.
    pub fn preview(&self, clean: &[f32], cancel: &Cancel) -> Result<Preview> {
        let frame_len = self.frame.tokens() * self.space.token_channels();
        let whole = self.space.pixel_grid(self.frame);
        let mut latent = Vec::new();
        for index in &self.decoded_frames {
            let tokens = &clean[index * frame_len..][..frame_len];
            let frame =
                self.space
                    .tokens_to_pixels(tokens, self.frame, &self.statistics, cancel)?;
            latent.extend(shrunk(&frame, whole, self.shrinking));
        }
        let grid = Grid {
            frames: self.decoded_frames.len(),
            ..shrunk_grid(whole, self.shrinking)
        };
        let mut pixels = Vec::new();
        decode::on_device(&self.backend, &*self.vae, &latent, grid, |frame| {
            pixels = self.backend.download(&frame)?;
            Ok(())
        })?;
        let bytes = pixels.into_iter().map(decode::to_byte).collect();
        let (mut pixels, transparency) = alpha::separate(bytes, self.vae.pixel_channels(), cancel)?;
        if let Some(transparency) = transparency {
            alpha::flatten(&mut pixels, &transparency);
        }
        let scale = self.vae.downsampling() * self.vae.upscale();
        Ok(Preview {
            width: grid.width * scale,
            height: grid.height * scale,
            pixels,
        })
    }
}

fn shrunk_grid(grid: Grid, factor: usize) -> Grid {
    Grid::image(grid.height.div_ceil(factor), grid.width.div_ceil(factor))
}

/// The means of squares of one channels-last frame.
fn shrunk(latent: &[f32], grid: Grid, factor: usize) -> Vec<f32> {
    let channels = latent.len() / grid.tokens();
    let small = shrunk_grid(grid, factor);
    let mut means = vec![0.0; small.tokens() * channels];
    for (at, pixel) in latent.chunks_exact(channels).enumerate() {
        let y = at / grid.width / factor;
        let x = at % grid.width / factor;
        // Squares at the edges are cut.
        let area = factor.min(grid.height - y * factor) * factor.min(grid.width - x * factor);
        for (mean, value) in means[(y * small.width + x) * channels..]
            .iter_mut()
            .zip(pixel)
        {
            *mean += value / area as f32;
        }
    }
    means
}
