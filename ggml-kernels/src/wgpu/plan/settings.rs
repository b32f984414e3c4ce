//! The choices among kernels: an adapter's defaults, and the text that overrides them.

use std::fmt;

use super::card::{AdapterKind, Card, SubgroupSizes};
use crate::{Error, Precision, Result};

const HELP: &str = "there are check=0, subgroups=0, matmul=f32|f16, fast=exact|int8, attention=f32|f16, \
    tile.f32=, tile.int8= and tile.f16=TOKENSxOUTPUTSxROWS, queries=2|4, lanes=32|64, tally=1, submit=GFLOP, panel=KIB and buffer=MIB";

/// The widest row whose 8-bit products cannot overflow their sum.
const WIDEST_INT8_ROW: usize = 1 << 16;
/// The most outputs for which [`Tile::NARROW`] is the quickest.
const FEW_OUTPUTS: usize = 32;

/// What a GEMM is fed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    F32,
    /// Each row is scaled into F16's range, for cooperative matrices.
    F16,
    /// Rows are balanced and rotated, then scaled by their absmax.
    Int8,
}

impl Operand {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Int8];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Int8 => "int8",
        }
    }

    /// Those that a setting can name.
    pub fn tiles(self) -> &'static [Tile] {
        const IN_REGISTERS: [Tile; 5] = [
            Tile::new(128, 128, 16),
            Tile::new(128, 128, 8),
            Tile::new(128, 64, 8),
            Tile::new(128, 64, 4),
            Tile::SMALL,
        ];
        const COOPERATIVE: [Tile; 4] = [
            Tile::new(128, 128, 64),
            Tile::new(128, 64, 64),
            Tile::new(128, 64, 32),
            Tile::new(64, 64, 32),
        ];
        match self {
            Self::F32 => &IN_REGISTERS,
            Self::Int8 => &IN_REGISTERS[1..],
            Self::F16 => &COOPERATIVE,
        }
    }
}

/// A workgroup's share of a GEMM's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub tokens: usize,
    pub outputs: usize,
    /// The tokens of one thread or, with cooperative matrices, of one subgroup.
    pub own_tokens: usize,
}

impl Tile {
    /// It needs few registers.
    pub const SMALL: Self = Self::new(64, 64, 4);
    /// For a prompt's few tokens.
    pub const SHORT: Self = Self::new(32, 64, 4);
    /// For an image's few colours.
    pub const NARROW: Self = Self::new(128, 16, 4);

    const fn new(tokens: usize, outputs: usize, own_tokens: usize) -> Self {
        Self {
            tokens,
            outputs,
            own_tokens,
        }
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.tokens, self.outputs, self.own_tokens)
    }
}

/// The bounds on the most arithmetic in one submission. See `device/pace.rs`.
#[derive(Clone, Copy, Debug)]
pub struct SubmissionSize {
    pub least: f64,
    pub largest: f64,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub card: Card,
    pub subgroups: Option<SubgroupSizes>,
    pub cooperative_matmul: bool,
    pub cooperative_attention: bool,
    pub int8_matmul: bool,
    /// By [`Operand`].
    tiles: [Tile; 3],
    /// The queries of one thread in F32 attention.
    pub own_queries: usize,
    pub submission: SubmissionSize,
    /// See `device/tally.rs`.
    pub counts_passes: bool,
    /// The most bytes of a matrix that are decoded at once, and that lie packed in one buffer.
    pub panel_bytes: usize,
    pub largest_buffer: usize,
}

impl Settings {
    pub fn new(card: Card) -> Self {
        let is_software = card.kind == AdapterKind::Software;
        // A driver on the CPU only imitates them.
        let is_cooperative = card.fragment_side.is_some() && !is_software;
        let in_registers = match card.kind {
            _ if card.has_few_registers => Tile::SMALL,
            AdapterKind::Discrete => Tile::new(128, 128, 8),
            _ => Tile::new(128, 64, 4),
        };
        let in_floats = match card.kind {
            // Its reads of workgroup memory are dear.
            AdapterKind::Software => Tile::new(128, 128, 16),
            _ => in_registers,
        };
        let cooperative = match card.fragment_side {
            Some(16) => Tile::new(128, 128, 64),
            _ => Tile::new(64, 64, 32),
        };
        // A third of a second at the slowest rate that each kind is thought to have.
        let submission_operations = match (card.kind, is_cooperative) {
            (AdapterKind::Software, _) => 1e9,
            (AdapterKind::Discrete, true) => 500e9,
            (AdapterKind::Discrete, false) | (_, true) => 125e9,
            (_, false) => 25e9,
        };
        Self {
            card,
            subgroups: card.subgroups,
            cooperative_matmul: is_cooperative,
            cooperative_attention: is_cooperative,
            // wgpu has no 8-bit cooperative matrices, and those in F16 outrun dot products.
            int8_matmul: card.has_int8_dot && !is_cooperative,
            tiles: [in_floats, cooperative, in_registers],
            own_queries: if card.has_few_registers || card.kind == AdapterKind::Integrated {
                2
            } else {
                4
            },
            submission: SubmissionSize {
                least: submission_operations,
                largest: 8.0 * submission_operations,
            },
            counts_passes: card.fails_silently,
            panel_bytes: card.largest_buffer.min(128 << 20),
            largest_buffer: card.largest_buffer,
        }
    }

    /// These settings with the comma-separated `overrides`.
    pub fn with(&self, overrides: &str) -> Result<Self> {
        let mut settings = self.clone();
        let each = overrides.split(',').map(str::trim);
        for setting in each.filter(|setting| !setting.is_empty()) {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let refusal = || {
                Error::Setting(format!(
                    "{setting:?} is not a wgpu setting that this adapter has: {HELP}"
                ))
            };
            settings.set(name, value).ok_or_else(refusal)?;
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let can_cooperate = self.card.fragment_side.is_some() && self.subgroups.is_some();
        let count = || value.parse::<usize>().ok().filter(|&count| count > 0);
        match (name, value) {
            // This one chooses no kernel, and is read when the adapter is opened.
            ("check", "0" | "1") => {}
            ("subgroups", "0") => {
                self.subgroups = None;
                self.cooperative_matmul = false;
                self.cooperative_attention = false;
            }
            ("matmul", "f32") => self.cooperative_matmul = false,
            ("matmul", "f16") if can_cooperate => self.cooperative_matmul = true,
            ("attention", "f32") => self.cooperative_attention = false,
            ("attention", "f16") if can_cooperate => self.cooperative_attention = true,
            ("fast", "exact" | "int8") => self.int8_matmul = value == "int8",
            ("tally", "1") => self.counts_passes = true,
            ("lanes", "32" | "64") => {
                let sizes = self.subgroups.as_mut()?;
                sizes.largest = sizes.largest.max(count()?);
            }
            ("queries", "2" | "4") => self.own_queries = count()?,
            ("submit", _) => {
                let billions: f64 = value.parse().ok()?;
                let operations = (billions > 0.0).then_some(billions * 1e9)?;
                self.submission = SubmissionSize {
                    least: operations,
                    largest: operations,
                };
            }
            ("panel", _) => self.panel_bytes = count()?.checked_mul(1 << 10)?,
            ("buffer", _) => {
                let bytes = count()?.checked_mul(1 << 20)?;
                self.largest_buffer = bytes.min(self.card.largest_buffer);
            }
            _ => {
                let name = name.strip_prefix("tile.")?;
                let operand = Operand::ALL.into_iter().find(|it| it.name() == name)?;
                let tile = operand.tiles().iter().find(|it| it.to_string() == value)?;
                self.tiles[operand as usize] = *tile;
            }
        }
        self.panel_bytes = self.panel_bytes.min(self.largest_buffer);
        Some(())
    }

    /// What an `outputs` × `cols` matrix of `precision` is multiplied in.
    pub fn operand(&self, precision: Precision, outputs: usize, cols: usize) -> Operand {
        if precision == Precision::Fast && self.int8_matmul && cols <= WIDEST_INT8_ROW {
            Operand::Int8
        } else if self.cooperative_matmul && outputs > FEW_OUTPUTS {
            Operand::F16
        } else {
            Operand::F32
        }
    }

    pub fn large_tile(&self, operand: Operand) -> Tile {
        self.tiles[operand as usize]
    }

    pub fn tile(&self, operand: Operand, tokens: usize, outputs: usize) -> Tile {
        match operand {
            Operand::F32 | Operand::Int8 if tokens <= Tile::SHORT.tokens => Tile::SHORT,
            Operand::F32 if outputs <= FEW_OUTPUTS => Tile::NARROW,
            _ => self.large_tile(operand),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_that_is_unknown_or_out_of_reach_is_refused_by_name() {
        let settings = Settings::new(Card::typical());
        let wrong = [
            "tile.f32=1x1x1",
            "tile=64x64x4",
            "matmul=f16",
            "submit=nan",
            "panel=0",
            "buffer=",
            "queries=3",
            "x",
        ];
        for setting in wrong {
            let error = settings.with(&format!("check=0, {setting}")).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{setting:?}")));
        }
        let changed = settings.with("tile.int8=64x64x4,buffer=3,,").unwrap();
        assert_eq!(changed.large_tile(Operand::Int8), Tile::SMALL);
        assert_eq!(changed.panel_bytes, 3 << 20);
    }

    #[test]
    fn without_subgroups_nothing_cooperates() {
        let settings = Settings::new(Card {
            fragment_side: Some(16),
            ..Card::typical()
        });
        assert_eq!(settings.operand(Precision::Fast, 64, 64), Operand::F16);
        let plain = settings.with("subgroups=0").unwrap();
        assert_eq!(plain.operand(Precision::Exact, 64, 64), Operand::F32);
        assert!(plain.with("attention=f16").is_err());
    }
}
