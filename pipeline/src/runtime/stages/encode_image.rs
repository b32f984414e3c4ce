//! Pixels to latents, a frame at a time, whole or in tiles.

use dit_models::Grid;
use dit_models::autoencoders::{Autoencoder, LatentStatistics};
use ggml_kernels::{Backend, Cancel, Element, Tensor};

use super::clip::Clip;
use super::finite::require_finite;
use super::tiles::{Resolution, Tiling};
use crate::media::Size;
use crate::media::raster::PIECE;
use crate::request::Observer;
use crate::sampling::latent::Place;
use crate::{Event, Result, Stage};

/// What the VAE makes of a picture: a normal distribution for each value of its latent.
pub(crate) struct Posterior {
    /// For each latent pixel, the means and then the log-variances.
    moments: Vec<f32>,
    channels: usize,
    /// If not, the means are the latent, and no noise is drawn for it.
    pub is_variational: bool,
    /// The VAE's own.
    pub statistics: LatentStatistics,
}

impl Posterior {
    /// Encodes `clip` in tiles of at most `tile` pixels a side.
    pub fn new<B: Backend>(
        backend: &B,
        vae: &dyn Autoencoder<B>,
        clip: &Clip,
        tile: Option<usize>,
        cancel: &Cancel,
        observer: &mut Observer<'_>,
    ) -> Result<Self> {
        let scale = vae.downsampling();
        let channels = vae.latent_channels();
        let size = Size::of(&*clip.first);
        let grid = Grid {
            frames: clip.latent_frames,
            height: size.height / scale,
            width: size.width / scale,
        };
        let ends = signed_values(clip, vae.pixel_channels(), cancel)?;
        let tiling = tile.map(|side| Tiling::new(grid, side / scale));

        let total = grid.frames * tiling.as_ref().map_or(1, Tiling::count);
        let mut done = 0;
        let mut encode = |ends: &[f32], grid| -> Result<_> {
            let mut moments = Vec::new();
            on_device(backend, vae, ends, grid, |frame| {
                moments.extend(backend.download(&frame)?);
                done += 1;
                if total > 1 {
                    observer.tell(Event::Tile { done, total })?;
                }
                Ok(())
            })?;
            Ok(moments)
        };

        let moments = match tiling {
            None => encode(&ends, grid)?,
            Some(tiling) => {
                let from = Resolution {
                    scale,
                    channels: vae.pixel_channels(),
                };
                let to = Resolution {
                    scale: 1,
                    channels: 2 * channels,
                };
                tiling.map(&ends, from, to, cancel, |tile| encode(tile, tiling.tile()))?
            }
        };
        require_finite(&moments, Stage::EncodeImage, None)?;
        Ok(Self {
            moments,
            channels,
            is_variational: vae.is_variational(),
            statistics: vae.statistics().clone(),
        })
    }

    pub fn mean(&self, place: Place) -> f32 {
        self.moments[2 * self.channels * place.pixel + place.channel]
    }

    pub fn std(&self, place: Place) -> f32 {
        let log_variance =
            self.moments[2 * self.channels * place.pixel + self.channels + place.channel];
        // The clamp is diffusers'.
        (0.5 * log_variance.clamp(-30.0, 20.0)).exp()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.moments.as_slice())
    }
}

/// The ends of `clip` in [-1, 1], with so many `channels`. An alpha that they lack is opaque.
fn signed_values(clip: &Clip, channels: usize, cancel: &Cancel) -> Result<Vec<f32>> {
    let area = Size::of(&*clip.first).area();
    let mut values = Vec::with_capacity(clip.ends().count() * area * channels);
    let signed = |&byte: &u8| f32::from(byte) / 127.5 - 1.0;
    for picture in clip.ends() {
        let own = usize::from(picture.color().channel_count());
        for piece in picture.as_bytes().chunks(own * PIECE) {
            cancel.check()?;
            if own == channels {
                values.extend(piece.iter().map(signed));
                continue;
            }
            for pixel in piece.chunks_exact(own) {
                values.extend(pixel.iter().map(signed));
                values.push(1.0);
            }
        }
    }
    Ok(values)
}

/// All the device's work for one tile, whose extent is `grid` in latent pixels. `ends` has the
/// pixels of [`Clip::ends`]. Each latent frame goes to `take` before the next is begun.
pub(crate) fn on_device<B: Backend>(
    backend: &B,
    vae: &dyn Autoencoder<B>,
    ends: &[f32],
    grid: Grid,
    mut take: impl FnMut(Tensor<B>) -> Result<()>,
) -> Result<()> {
    let video = Grid {
        frames: 1 + (grid.frames - 1) * vae.temporal_downsampling(),
        height: grid.height * vae.downsampling(),
        width: grid.width * vae.downsampling(),
    };
    let area = video.height * video.width;
    let channels = vae.pixel_channels();
    let (first, last) = ends.split_at(area * channels);
    let frame = move |index| {
        let upload = |pixels| backend.upload(pixels, area, channels, Element::Activation);
        Ok(match index {
            0 => upload(first)?,
            _ if index + 1 == video.frames && !last.is_empty() => upload(last)?,
            _ => backend.zeros(area, channels, Element::Activation)?,
        })
    };
    vae.encode_frames(backend, Box::new((0..video.frames).map(frame)), video)?
        .try_for_each(|frame| take(frame?))
}
