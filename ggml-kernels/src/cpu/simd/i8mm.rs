//! The loop around `smmla`, which multiplies two rows of eight signed bytes by two columns of eight
//! into 2 × 2 sums. That is twice the work of `sdot`.
//!
//! | Registers | Hold |
//! |---|---|
//! | `v0` to `v2` | three pairs of rows |
//! | `v3` to `v6` | four of the eight pairs of columns at a time |
//! | `v8` to `v31` | the sums: eight for each pair of rows |
//!
//! Eight codes of depth take 11 vectors from memory for 24 `smmla`, and each sum waits for no other
//! of those, so the multipliers set the pace. The loop is assembly because the intrinsic is not yet
//! stable, and around single instructions the compiler moves sums between registers.

use std::arch::aarch64::float32x4_t;
use std::arch::{asm, is_aarch64_feature_detected};

use super::arm::Neon;
use super::prefetch::Upcoming;

/// For each pair of rows and of columns, the upper row's two integers and then the lower row's.
pub type PairSums = [[float32x4_t; 8]; 3];

/// The 8-bit matrix product of Armv8.6.
#[derive(Clone, Copy)]
pub struct I8mm(Neon);

macro_rules! clear {
    ($($sum:literal)+) => { concat!($("movi v", $sum, ".4s, #0\n",)+) };
}

/// One pair of columns times the three pairs of rows.
macro_rules! multiply {
    ($cols:literal => $top:literal $middle:literal $bottom:literal) => {
        concat!(
            concat!("smmla v", $top, ".4s, v0.16b, v", $cols, ".16b\n"),
            concat!("smmla v", $middle, ".4s, v1.16b, v", $cols, ".16b\n"),
            concat!("smmla v", $bottom, ".4s, v2.16b, v", $cols, ".16b\n"),
        )
    };
}

/// Eight codes of depth, whose weights start `$offset` bytes into the step's.
macro_rules! half_step {
    ($top:literal $middle:literal $bottom:literal, $offset:literal) => {
        concat!(
            concat!("ldr q0, [", $top, ", {at}]\n"),
            concat!("ldr q1, [", $middle, ", {at}]\n"),
            concat!("ldr q2, [", $bottom, ", {at}]\n"),
            concat!("ldp q3, q4, [{panel}, #", $offset, "]\n"),
            concat!("ldp q5, q6, [{panel}, #", $offset, " + 32]\n"),
            multiply!(3 => 8 16 24),
            multiply!(4 => 9 17 25),
            concat!("ldp q3, q4, [{panel}, #", $offset, " + 64]\n"),
            multiply!(5 => 10 18 26),
            multiply!(6 => 11 19 27),
            concat!("ldp q5, q6, [{panel}, #", $offset, " + 96]\n"),
            multiply!(3 => 12 20 28),
            multiply!(4 => 13 21 29),
            multiply!(5 => 14 22 30),
            multiply!(6 => 15 23 31),
        )
    };
}

impl I8mm {
    pub fn detect() -> Option<Self> {
        let neon = Neon::detect()?;
        is_aarch64_feature_detected!("i8mm").then_some(Self(neon))
    }

    pub fn neon(self) -> Neon {
        self.0
    }

    /// Overwrites `sums` with `inputs` times `panel`, both laid out as `pair_tile` says, and
    /// fetches `upcoming` meanwhile.
    #[inline]
    pub fn sum_products(
        self,
        inputs: &[&[f32]; 6],
        upcoming: &[Upcoming; 6],
        panel: &[f32],
        sums: &mut PairSums,
    ) {
        // SAFETY: `detect` found the feature.
        unsafe { sum_products(inputs, upcoming, panel, sums) }
    }
}

#[target_feature(enable = "neon,i8mm")]
fn sum_products(
    inputs: &[&[f32]; 6],
    upcoming: &[Upcoming; 6],
    panel: &[f32],
    sums: &mut PairSums,
) {
    let len = inputs[0].len();
    assert!(len > 0 && len.is_multiple_of(4));
    assert!(inputs.iter().all(|row| row.len() == len));
    assert!(panel.len() / 16 >= len);
    // SAFETY: each of the `len / 4` steps reads four floats of every row and 64 of the panel, which
    // were just found to exist. The stores fill `sums` exactly, and a prefetch never faults.
    unsafe {
        asm!(
            clear!(8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31),
            "2:",
            // Once for each cache line.
            "tst {at}, #63",
            "b.ne 3f",
            "prfm pldl2keep, [{upcoming0}, {at}]",
            "prfm pldl2keep, [{upcoming1}, {at}]",
            "prfm pldl2keep, [{upcoming2}, {at}]",
            "prfm pldl2keep, [{upcoming3}, {at}]",
            "prfm pldl2keep, [{upcoming4}, {at}]",
            "prfm pldl2keep, [{upcoming5}, {at}]",
            "3:",
            half_step!("{row0}" "{row2}" "{row4}", 0),
            half_step!("{row1}" "{row3}" "{row5}", 128),
            "add {panel}, {panel}, #256",
            "add {at}, {at}, #16",
            "cmp {at}, {end}",
            "b.ne 2b",
            "st1 {{v8.4s-v11.4s}}, [{sums}], #64",
            "st1 {{v12.4s-v15.4s}}, [{sums}], #64",
            "st1 {{v16.4s-v19.4s}}, [{sums}], #64",
            "st1 {{v20.4s-v23.4s}}, [{sums}], #64",
            "st1 {{v24.4s-v27.4s}}, [{sums}], #64",
            "st1 {{v28.4s-v31.4s}}, [{sums}]",
            at = inout(reg) 0_usize => _,
            end = in(reg) size_of_val(inputs[0]),
            panel = inout(reg) panel.as_ptr() => _,
            sums = inout(reg) sums.as_mut_ptr() => _,
            row0 = in(reg) inputs[0].as_ptr(),
            row1 = in(reg) inputs[1].as_ptr(),
            row2 = in(reg) inputs[2].as_ptr(),
            row3 = in(reg) inputs[3].as_ptr(),
            row4 = in(reg) inputs[4].as_ptr(),
            row5 = in(reg) inputs[5].as_ptr(),
            upcoming0 = in(reg) upcoming[0].as_ptr(),
            upcoming1 = in(reg) upcoming[1].as_ptr(),
            upcoming2 = in(reg) upcoming[2].as_ptr(),
            upcoming3 = in(reg) upcoming[3].as_ptr(),
            upcoming4 = in(reg) upcoming[4].as_ptr(),
            upcoming5 = in(reg) upcoming[5].as_ptr(),
            out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _,
            out("v6") _, out("v8") _, out("v9") _, out("v10") _, out("v11") _, out("v12") _,
            out("v13") _, out("v14") _, out("v15") _, out("v16") _, out("v17") _, out("v18") _,
            out("v19") _, out("v20") _, out("v21") _, out("v22") _, out("v23") _, out("v24") _,
            out("v25") _, out("v26") _, out("v27") _, out("v28") _, out("v29") _, out("v30") _,
            out("v31") _,
            options(nostack),
        );
    }
}
