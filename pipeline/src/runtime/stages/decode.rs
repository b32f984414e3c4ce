//! The latent to 8-bit pixels, a frame at a time, whole or in tiles.

use dit_models::Grid;
use dit_models::autoencoders::Autoencoder;
use ggml_kernels::{Backend, Cancel, Element, Tensor};

use super::finite::require_finite;
use super::tiles::{Resolution, Tiling};
use crate::load::Model;
use crate::media::raster::PIECE;
use crate::request::Observer;
use crate::{Event, Result, Stage};

/// The sampler's result.
pub(crate) struct Latent<'a> {
    /// `[tokens, channels]`
    pub tokens: &'a [f32],
    pub grid: Grid,
}

/// Decodes `latent` in tiles of at most `tile` pixels a side.
pub(crate) fn run<B: Backend>(
    backend: &B,
    model: &Model,
    vae: &dyn Autoencoder<B>,
    Latent { tokens, grid }: Latent<'_>,
    tile: Option<usize>,
    cancel: &Cancel,
    observer: &mut Observer<'_>,
) -> Result<Vec<u8>> {
    let space = &model.space;
    let statistics = model.recipe().statistics(vae.statistics());
    let latent = space.tokens_to_pixels(tokens, grid, &statistics, cancel)?;
    let grid = space.pixel_grid(grid);
    let tiling = tile.map(|side| Tiling::new(grid, side / space.strides.spatial));

    let total = space.decoded_frames(grid) * tiling.as_ref().map_or(1, Tiling::count);
    let mut done = 0;
    let mut download = |frame: Tensor<B>| -> Result<_> {
        let pixels = backend.download(&frame)?;
        for piece in pixels.chunks(PIECE) {
            cancel.check()?;
            require_finite(piece, Stage::Decode, None)?;
        }
        done += 1;
        if total > 1 {
            observer.tell(Event::Tile { done, total })?;
        }
        Ok(pixels)
    };

    let mut bytes = Vec::new();
    let Some(tiling) = tiling else {
        on_device(backend, vae, &latent, grid, |frame| {
            append_as_bytes(&mut bytes, &download(frame)?, cancel)
        })?;
        return Ok(bytes);
    };
    let from = Resolution {
        scale: 1,
        channels: space.channels,
    };
    let to = Resolution {
        scale: space.strides.spatial * space.upscale,
        channels: vae.pixel_channels(),
    };
    let blended = tiling.map(&latent, from, to, cancel, |tile| {
        let mut frames = Vec::new();
        on_device(backend, vae, tile, tiling.tile(), |frame| {
            frames.extend(download(frame)?);
            Ok(())
        })?;
        Ok(frames)
    })?;
    append_as_bytes(&mut bytes, &blended, cancel)?;
    Ok(bytes)
}

fn append_as_bytes(bytes: &mut Vec<u8>, values: &[f32], cancel: &Cancel) -> Result<()> {
    bytes.reserve(values.len());
    for piece in values.chunks(PIECE) {
        cancel.check()?;
        bytes.extend(piece.iter().copied().map(to_byte));
    }
    Ok(())
}

/// From [-1, 1]. The cast saturates, which is the clamp.
pub(crate) fn to_byte(value: f32) -> u8 {
    (value * 127.5 + 128.0) as u8
}

/// All the device's work for one tile. Each frame goes to `take` before the next is begun.
pub(crate) fn on_device<B: Backend>(
    backend: &B,
    vae: &dyn Autoencoder<B>,
    latent: &[f32],
    grid: Grid,
    mut take: impl FnMut(Tensor<B>) -> Result<()>,
) -> Result<()> {
    let latent = backend.upload(
        latent,
        grid.tokens(),
        vae.latent_channels(),
        Element::Activation,
    )?;
    vae.decode_frames(backend, latent.view(), grid)?
        .try_for_each(|frame| take(frame?))
}
