//! What four-bit codes stand for.

/// The sixteen values of a [`Format::U4`](crate::Format::U4) matrix's codes, and which of a byte's
/// two codes comes first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Codebook {
    /// The value of each code.
    pub levels: [f32; 16],
    /// Whether the even column is in a byte's high nibble.
    pub high_first: bool,
}

impl Codebook {
    /// The levels of the four-bit float E2M1, which nvfp4 has.
    pub const E2M1: [f32; 16] = [
        0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0,
    ];
}

/// A codebook, with both values of every byte, so that decoding is one load and one store a byte.
pub struct Pairs {
    pub codebook: Codebook,
    of_byte: [[f32; 2]; 256],
}

impl Pairs {
    pub fn new(codebook: Codebook) -> Self {
        let pair = |byte: usize| {
            let low = codebook.levels[byte & 15];
            let high = codebook.levels[byte >> 4];
            match codebook.high_first {
                true => [high, low],
                false => [low, high],
            }
        };
        Self {
            codebook,
            of_byte: std::array::from_fn(pair),
        }
    }

    pub fn look_up(&self, bytes: &[u8], out: &mut [f32]) {
        for (pair, &byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
            *pair = self.of_byte[usize::from(byte)];
        }
    }
}
