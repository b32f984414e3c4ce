//! The starting noise: `torch.randn` in float32 from a seeded CPU generator.

use dit_models::Grid;
use ggml_kernels::Cancel;
use rand_mt::Mt;

use super::latent::LatentSpace;
use crate::Result;
use crate::media::raster::PIECE;

/// PyTorch turns uniform values into normal ones in blocks of this many.
const BLOCK: usize = 16;

/// Where an image's random values come from.
pub(crate) enum Noise {
    Seeded(Box<Generator>),
    /// For a plan, which needs only their number.
    Zeros,
}

impl Noise {
    pub fn seeded(seed: u64) -> Self {
        Self::Seeded(Box::new(Generator::new(seed)))
    }

    pub fn draw(&mut self, count: usize) -> Vec<f32> {
        match self {
            Self::Seeded(generator) => generator.randn(count),
            Self::Zeros => vec![0.0; count],
        }
    }

    /// [`Self::draw`], unless it is cancelled.
    pub fn draw_until(&mut self, count: usize, cancel: &Cancel) -> Result<Vec<f32>> {
        let Self::Seeded(generator) = self else {
            return Ok(self.draw(count));
        };
        // Whole blocks come out the same in any pieces, and the last piece has the ragged end.
        const { assert!(PIECE.is_multiple_of(BLOCK)) };
        let mut values = Vec::with_capacity(count);
        while values.len() < count {
            cancel.check()?;
            let left = count - values.len();
            values.extend(generator.randn(if left < 2 * PIECE { left } else { PIECE }));
        }
        Ok(values)
    }

    /// A whole latent, `[tokens, channels]`, drawn in the shape in which diffusers draws it.
    pub fn draw_latent(
        &mut self,
        space: &LatentSpace,
        grid: Grid,
        cancel: &Cancel,
    ) -> Result<Vec<f32>> {
        let drawn = self.draw_until(grid.tokens() * space.token_channels(), cancel)?;
        match self {
            Self::Seeded(_) => space.noise_to_tokens(drawn, grid, cancel),
            Self::Zeros => Ok(drawn),
        }
    }
}

/// A `torch.Generator("cpu")`. Successive draws continue one stream, as they do there.
pub(crate) struct Generator(Mt);

impl Generator {
    /// `manual_seed(seed)`, which keeps only the low 32 bits.
    pub fn new(seed: u64) -> Self {
        Self(Mt::new(seed as u32))
    }

    /// `torch.randn(count)`. PyTorch uses another method below 16 values, and no latent is that
    /// small.
    pub fn randn(&mut self, count: usize) -> Vec<f32> {
        let mut values: Vec<f32> = (0..count).map(|_| self.uniform()).collect();
        let (blocks, rest) = values.as_chunks_mut::<BLOCK>();
        let ragged = !rest.is_empty();
        blocks.iter_mut().for_each(box_muller);
        if ragged && let Some(last) = values.last_chunk_mut::<BLOCK>() {
            last.fill_with(|| self.uniform());
            box_muller(last);
        }
        values
    }

    fn uniform(&mut self) -> f32 {
        (self.0.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32
    }
}

fn box_muller(block: &mut [f32; BLOCK]) {
    let (first, second) = block.split_at_mut(BLOCK / 2);
    for (a, b) in first.iter_mut().zip(second) {
        let radius = (-2.0 * (1.0 - *a).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * *b).sin_cos();
        *a = radius * cos;
        *b = radius * sin;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_close(found: &[f32], expected: &[f32]) {
        assert!(
            found
                .iter()
                .zip(expected)
                .all(|(a, b)| (a - b).abs() < 2e-6),
            "{found:?} is not {expected:?}"
        );
    }

    #[test]
    fn whole_blocks_match_torch() {
        let values = Generator::new(42).randn(64);
        assert_close(&values[..3], &[1.926915, 1.487284, 0.900717]);
        assert_close(&values[61..], &[1.844594, -1.184537, 1.383549]);
    }

    #[test]
    fn noise_that_is_drawn_in_pieces_is_the_same_and_can_be_cancelled() {
        let count = 3 * PIECE + 5;
        let cancel = Cancel::new();
        let in_pieces = Noise::seeded(1).draw_until(count, &cancel).unwrap();
        assert!(in_pieces == Noise::seeded(1).draw(count));
        cancel.cancel();
        assert!(Noise::seeded(1).draw_until(count, &cancel).is_err());
    }

    #[test]
    fn a_ragged_tail_and_the_next_draw_match_torch() {
        let mut generator = Generator::new((1 << 32) + 5);
        assert_close(
            &generator.randn(21)[18..],
            &[-1.172414, -1.50694, -0.148105],
        );
        assert_close(&generator.randn(16)[..3], &[0.287950, 0.936796, -2.403135]);
    }
}
