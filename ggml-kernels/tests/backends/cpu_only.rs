//! What the CPU backend promises beyond the trait.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ggml_kernels::{Backend, Cpu, Element, Error, InstructionSet, Precision};
use rayon::prelude::*;

use crate::memory::Toy;

fn toy_result(cpu: &Cpu, tokens: usize) -> Vec<f32> {
    cpu.download(
        &Toy::new(cpu, tokens, 128)
            .and_then(|toy| toy.step(cpu))
            .unwrap(),
    )
    .unwrap()
}

#[test]
fn results_do_not_depend_on_the_threads() {
    for precision in [Precision::Exact, Precision::Fast] {
        let [one, seven] = [1, 7].map(|n| {
            toy_result(
                &Cpu::with_threads(n).unwrap().with_precision(precision),
                600,
            )
        });
        assert!(one.iter().all(|value| value.is_finite()));
        assert!(one == seven, "{precision:?}");
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn i8mm_gives_the_dot_products_results() {
    use std::io::Write;

    let result = |set| {
        let cpu = Cpu::with_instruction_set(1, set).unwrap();
        toy_result(&cpu.with_precision(Precision::Fast), 70)
    };
    if !InstructionSet::available().contains(&InstructionSet::NeonI8mm) {
        // The test harness hides `eprintln!`, but not a direct write.
        let _ = writeln!(std::io::stderr(), "SKIPPED: this CPU has no i8mm");
        return;
    }
    assert!(result(InstructionSet::NeonI8mm) == result(InstructionSet::NeonDot));
}

#[test]
fn one_backend_serves_a_callers_own_parallel_loop() {
    let cpu = Cpu::with_threads(2).unwrap();
    let alone = toy_result(&cpu, 70);
    assert!(
        (0..6)
            .into_par_iter()
            .all(|_| toy_result(&cpu, 70) == alone)
    );
}

#[test]
fn impossible_requests_are_errors() {
    let lacking = if cfg!(target_arch = "aarch64") {
        InstructionSet::Avx2
    } else {
        InstructionSet::Neon
    };
    assert!(matches!(
        Cpu::with_instruction_set(1, lacking),
        Err(Error::UnsupportedDevice(_))
    ));
    assert!(
        Cpu::with_threads(usize::MAX)
            .unwrap_err()
            .to_string()
            .contains("the limit is 1024")
    );
    let vast = Cpu::with_threads(1)
        .unwrap()
        .empty(1 << 28, 1 << 27, Element::F32);
    assert!(matches!(vast, Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_repeated_step_allocates_nothing() {
    for precision in [Precision::Exact, Precision::Fast] {
        let cpu = Cpu::with_threads(1).unwrap().with_precision(precision);
        let toy = Toy::new(&cpu, 70, 128).unwrap();
        let [first, _, steady] = [(); 3].map(|()| {
            let faults = page_faults();
            ALLOCATED.set(0);
            toy.step(&cpu).unwrap();
            (
                ALLOCATED.get(),
                page_faults()
                    .zip(faults)
                    .map(|(after, before)| after - before),
            )
        });
        assert!(
            first.1.is_none_or(|faults| faults > 0) && steady.1.is_none_or(|faults| faults == 0),
            "{first:?}, {steady:?}"
        );
        // `Attention` lists its sequences in a vector.
        assert!(steady.0 <= 64, "{precision:?}: {} bytes", steady.0);
    }
}

/// This thread's, where the system tells. Tensors are mapped, so a new one shows here and not in
/// the allocator.
fn page_faults() -> Option<u64> {
    std::fs::read_to_string("/proc/thread-self/stat")
        .ok()?
        .rsplit(')')
        .next()?
        .split_whitespace()
        .nth(7)?
        .parse()
        .ok()
}

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
