//! Seeded operands for checks and benchmarks, and how far a result is from its reference.

use std::ops::RangeInclusive;
use std::sync::Arc;

use half::bf16;

use crate::{BlockScales, Codebook, Format, Packed, Result};

/// A xorshift generator.
pub struct Noise(u64);

impl Noise {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1)
    }

    fn bits(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    /// Strictly between 0 and 1.
    fn uniform(&mut self) -> f32 {
        ((self.bits() >> 41) as f32 + 0.5) / (1 << 23) as f32
    }

    /// Normal values that BF16 holds exactly. A GPU draws more power, and so runs slower, on these than on zeros or on a
    /// few distinct values.
    pub fn normal(&mut self, len: usize, deviation: f32) -> Vec<f32> {
        // A prime, so that no two rows of a large matrix are alike.
        const PERIOD: usize = 100_003;
        let box_muller = |_| {
            let radius = (-2.0 * self.uniform().ln()).sqrt();
            let angle = std::f32::consts::TAU * self.uniform();
            bf16::from_f32(deviation * radius * angle.cos()).to_f32()
        };
        let period: Vec<f32> = (0..len.min(PERIOD)).map(box_muller).collect();
        let mut values = period.repeat(len.div_ceil(PERIOD));
        values.truncate(len);
        values
    }

    /// Weights that about keep their input's size.
    pub fn weights(&mut self, format: Format, rows: usize, cols: usize) -> Result<Packed> {
        if format.can_encode() {
            let values = self.normal(rows * cols, (cols as f32).sqrt().recip());
            return Packed::encode(format, rows, cols, &values);
        }
        match format {
            Format::I8 => return self.int8(rows, cols),
            Format::U4 => return self.nvfp4(rows, cols),
            _ => {}
        }
        // Without an encoder, random blocks are drawn until one has a usual size.
        let wanted_bytes = rows * cols / format.block_len() * format.block_bytes();
        let mut bytes = Vec::with_capacity(wanted_bytes);
        let mut values = vec![0.0; format.block_len()];
        while bytes.len() < wanted_bytes {
            let block: Vec<u8> = (0..format.block_bytes())
                .map(|_| (self.bits() >> 32) as u8)
                .collect();
            format.decode(&block, &mut values)?;
            if (0.02..0.2).contains(&root_mean_square(values.iter().copied())) {
                bytes.extend(block);
            }
        }
        Packed::new(format, rows, cols, bytes)
    }

    /// Bytes from `range`.
    fn bytes(&mut self, len: usize, range: RangeInclusive<u8>) -> Vec<u8> {
        let count = range.len() as u64;
        let byte = |_| range.start() + ((self.bits() >> 32) % count) as u8;
        (0..len).map(byte).collect()
    }

    /// Codes with a scale for each row.
    pub fn int8(&mut self, rows: usize, cols: usize) -> Result<Packed> {
        let codes = self.bytes(rows * cols, 0..=255);
        let unit = (cols as f32).sqrt().recip() / 128.0;
        let scales = (0..rows).map(|_| unit * (1.0 + self.uniform())).collect();
        Packed::new(Format::I8, rows, cols, codes)?.with_scales(scales, 1, cols)
    }

    /// Four-bit floats, with an fp8 scale of 1 to 2 for each 16.
    pub fn nvfp4(&mut self, rows: usize, cols: usize) -> Result<Packed> {
        let codes = self.bytes(rows * cols / 2, 0..=255);
        let codebook = Codebook {
            levels: Codebook::E2M1,
            high_first: true,
        };
        let scales = self.bytes((rows * cols).div_ceil(16), 0x38..=0x40);
        let factor = (cols as f32).sqrt().recip() / 4.0;
        Packed::new(Format::U4, rows, cols, codes)?
            .with_codebook(codebook)?
            .with_block_scales(BlockScales::fp8(16, factor).stored_in(Arc::new(scales), 0))
    }

    /// fp8, with a scale of 1/2 to 2 for each 32.
    pub fn mxfp8(&mut self, rows: usize, cols: usize) -> Result<Packed> {
        let scales = self.bytes((rows * cols).div_ceil(32), 126..=128);
        self.weights(Format::F8E4M3, rows, cols)?
            .with_block_scales(BlockScales::powers_of_two(32).stored_in(Arc::new(scales), 0))
    }
}

pub fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = values.len() as f64;
    let squares: f64 = values.map(|value| f64::from(value).powi(2)).sum();
    (squares / count).sqrt()
}

/// `‖found − wanted‖ / ‖wanted‖`, which is NaN if a value is.
pub fn relative_error(found: &[f32], wanted: &[f32]) -> f64 {
    let errors = found
        .iter()
        .zip(wanted)
        .map(|(found, wanted)| found - wanted);
    root_mean_square(errors) / root_mean_square(wanted.iter().copied())
}
