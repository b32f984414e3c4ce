//! The three arrangements of a latent: PyTorch's noise, the transformer's tokens and the VAE's
//! pixels.

use dit_models::Grid;
use dit_models::autoencoders::LatentStatistics;
use ggml_kernels::Cancel;
use model_probe::Strides;

use crate::Result;
use crate::media::Size;

/// All that relates a model's tokens to its VAE's latent pixels, and those to an image.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LatentSpace {
    pub layout: Layout,
    /// The latent pixels along each side of a token.
    pub patch: usize,
    /// The sides that the model works at are multiples of this many pixels: one token or more.
    pub size_multiple: usize,
    /// The channels of a latent pixel.
    pub channels: usize,
    /// The channels of an image's pixel: 3, or 4 with alpha.
    pub pixel_channels: usize,
    pub strides: Strides,
    /// How many times larger than the strides say the VAE decodes each side.
    pub upscale: usize,
}

/// Where one value of `[tokens, channels]` lies.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// Its latent pixel, counted through all rows and frames.
    pub pixel: usize,
    /// Its channel in that pixel.
    pub channel: usize,
    /// Its column in the token.
    column: usize,
}

/// How a family arranges its latent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub order: PatchOrder,
    pub noise: NoiseShape,
}

/// The order of a token's values.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PatchOrder {
    /// `(channel, dy, dx)`
    ChannelFirst,
    /// `(dy, dx, channel)`
    ChannelLast,
}

/// The shape in which diffusers draws the noise.
#[derive(Clone, Copy, Debug)]
pub(crate) enum NoiseShape {
    /// `[token channels, frames, token rows, token columns]`
    TokenPlanes,
    /// `[VAE channels, frames, latent rows, latent columns]`
    PixelPlanes,
    /// `[tokens, token channels]`
    Tokens,
}

impl LatentSpace {
    /// The pixels along each side of a token.
    pub fn token_side(&self) -> usize {
        self.patch * self.strides.spatial
    }

    pub fn token_channels(&self) -> usize {
        self.patch * self.patch * self.channels
    }

    /// The tokens of `frames` of `size`.
    pub fn token_grid(&self, size: Size, frames: usize) -> Grid {
        Grid {
            frames: frames.div_ceil(self.strides.temporal),
            height: size.height / self.token_side(),
            width: size.width / self.token_side(),
        }
    }

    /// The latent pixels under a grid of tokens.
    pub fn pixel_grid(&self, tokens: Grid) -> Grid {
        Grid {
            height: tokens.height * self.patch,
            width: tokens.width * self.patch,
            ..tokens
        }
    }

    /// The size of the image under a grid of tokens.
    pub fn image_size(&self, tokens: Grid) -> Size {
        Size::new(
            tokens.width * self.token_side(),
            tokens.height * self.token_side(),
        )
    }

    /// The frames that a latent of `grid` decodes to. Its first frame stands for only one.
    pub fn decoded_frames(&self, grid: Grid) -> usize {
        1 + (grid.frames - 1) * self.strides.temporal
    }

    /// Rearranges freshly drawn noise into `[tokens, channels]`.
    pub fn noise_to_tokens(
        &self,
        noise: Vec<f32>,
        grid: Grid,
        cancel: &Cancel,
    ) -> Result<Vec<f32>> {
        match self.layout.noise {
            NoiseShape::Tokens => Ok(noise),
            NoiseShape::TokenPlanes => {
                let mut rows = Vec::with_capacity(noise.len());
                for token in 0..grid.tokens() {
                    cancel.check()?;
                    rows.extend(noise[token..].iter().step_by(grid.tokens()));
                }
                Ok(rows)
            }
            NoiseShape::PixelPlanes => {
                let plane = self.pixel_grid(grid).tokens();
                self.gather(grid, cancel, |place| {
                    noise[place.channel * plane + place.pixel]
                })
            }
        }
    }

    /// De-normalizes `[tokens, channels]` and spreads it into the VAE's
    /// `[latent pixels, channels]`.
    pub fn tokens_to_pixels(
        &self,
        tokens: &[f32],
        grid: Grid,
        statistics: &LatentStatistics,
        cancel: &Cancel,
    ) -> Result<Vec<f32>> {
        let mut pixels = vec![0.0; tokens.len()];
        self.visit(grid, cancel, |index, place| {
            let entry = self.statistic(statistics, place);
            pixels[place.pixel * self.channels + place.channel] =
                tokens[index] * statistics.std[entry] + statistics.mean[entry];
        })?;
        Ok(pixels)
    }

    /// The normalized `[tokens, channels]` of the VAE's `value` at each place.
    pub fn normalized(
        &self,
        grid: Grid,
        statistics: &LatentStatistics,
        cancel: &Cancel,
        value: impl Fn(Place) -> f32,
    ) -> Result<Vec<f32>> {
        self.gather(grid, cancel, |place| {
            let entry = self.statistic(statistics, place);
            (value(place) - statistics.mean[entry]) / statistics.std[entry]
        })
    }

    /// `[tokens, channels]` of the `value` at each place.
    pub fn gather(
        &self,
        grid: Grid,
        cancel: &Cancel,
        value: impl Fn(Place) -> f32,
    ) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(grid.tokens() * self.token_channels());
        self.visit(grid, cancel, |_, place| values.push(value(place)))?;
        Ok(values)
    }

    /// Statistics have an entry for each value of a token, or one for each of the VAE's channels.
    fn statistic(&self, statistics: &LatentStatistics, place: Place) -> usize {
        if statistics.mean.len() == self.channels {
            place.channel
        } else {
            place.column
        }
    }

    /// Goes through `[tokens, channels]` in order, giving each value's index and place.
    fn visit(&self, grid: Grid, cancel: &Cancel, mut each: impl FnMut(usize, Place)) -> Result<()> {
        let patch = self.patch;
        let line = grid.width * patch;
        let place_in_first_token = |column| {
            let (channel, offset) = match self.layout.order {
                PatchOrder::ChannelFirst => (column / (patch * patch), column % (patch * patch)),
                PatchOrder::ChannelLast => (column % self.channels, column / self.channels),
            };
            let pixel = offset / patch * line + offset % patch;
            Place {
                pixel,
                channel,
                column,
            }
        };
        let places: Vec<_> = (0..self.token_channels())
            .map(place_in_first_token)
            .collect();
        for token in 0..grid.tokens() {
            cancel.check()?;
            // Frames follow one another, so their rows can be counted straight through.
            let corner = (token / grid.width * line + token % grid.width) * patch;
            for &place in &places {
                let pixel = corner + place.pixel;
                each(
                    token * places.len() + place.column,
                    Place { pixel, ..place },
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_drawn_as_planes_comes_back_as_the_same_picture() {
        let grid = Grid::image(2, 3);
        let channels = 2;
        let pixels = 24;
        let planes: Vec<f32> = (0..channels * pixels).map(|value| value as f32).collect();
        let statistics = LatentStatistics::new(vec![0.0, 100.0], vec![1.0, 2.0]);
        let expected: Vec<f32> = (0..pixels)
            .flat_map(|at| [planes[at], planes[pixels + at] * 2.0 + 100.0])
            .collect();
        for (order, first_token) in [
            (
                PatchOrder::ChannelFirst,
                [0.0, 1.0, 6.0, 7.0, 24.0, 25.0, 30.0, 31.0],
            ),
            (
                PatchOrder::ChannelLast,
                [0.0, 24.0, 1.0, 25.0, 6.0, 30.0, 7.0, 31.0],
            ),
        ] {
            let layout = Layout {
                order,
                noise: NoiseShape::PixelPlanes,
            };
            let strides = Strides {
                spatial: 8,
                temporal: 1,
            };
            let space = LatentSpace {
                layout,
                patch: 2,
                size_multiple: 16,
                channels,
                pixel_channels: 3,
                strides,
                upscale: 1,
            };
            let cancel = &Cancel::new();
            let tokens = space.noise_to_tokens(planes.clone(), grid, cancel).unwrap();
            assert_eq!(tokens[..8], first_token);
            let pixels = space.tokens_to_pixels(&tokens, grid, &statistics, cancel);
            assert_eq!(pixels.unwrap(), expected);
        }
    }
}
