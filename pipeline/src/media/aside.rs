//! Work that cannot be interrupted, such as a codec's. It runs on a thread of its own, so that the
//! wait for it can be cancelled.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use ggml_kernels::Cancel;

use crate::Result;

/// How long the waiting thread sleeps between looks at its flag.
const WAIT: Duration = Duration::from_millis(10);

type Output = Box<dyn Any + Send>;

/// Work that was cancelled, and goes on to its end unheeded. New work waits for it, so that it never piles up.
static ABANDONED: Mutex<Vec<Arc<AtomicBool>>> = Mutex::new(Vec::new());

/// What `work` returns, or [`Error::Cancelled`](crate::Error::Cancelled) as soon as `cancel` is set.
pub(crate) fn run<T: Send + 'static>(
    cancel: &Cancel,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    // A thread's code is large, and this way it is compiled once.
    let output = run_boxed(cancel, Box::new(|| Box::new(work())))?;
    *output.downcast().expect("it is what the work returned")
}

fn run_boxed(cancel: &Cancel, work: Box<dyn FnOnce() -> Output + Send>) -> Result<Output> {
    let abandoned = || ABANDONED.lock().unwrap_or_else(PoisonError::into_inner);
    wait_until(cancel, &|| {
        let mut others = abandoned();
        others.retain(|has_ended| !has_ended.load(SeqCst));
        others.is_empty()
    })?;

    let has_ended = Arc::new(AtomicBool::new(false));
    let its_end = has_ended.clone();
    let waiter = thread::current();
    let thread = thread::spawn(move || {
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        its_end.store(true, SeqCst);
        waiter.unpark();
        outcome
    });
    if let Err(cancelled) = wait_until(cancel, &|| has_ended.load(SeqCst)) {
        abandoned().push(has_ended);
        return Err(cancelled);
    }
    let outcome = thread.join().flatten();
    Ok(outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}

fn wait_until(cancel: &Cancel, holds: &dyn Fn() -> bool) -> Result<()> {
    cancel.check()?;
    while !holds() {
        thread::park_timeout(WAIT);
        cancel.check()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Error;

    #[test]
    fn a_cancel_does_not_wait_for_the_work_and_the_next_work_does() {
        let cancel = Cancel::new();
        let (release, released) = mpsc::channel::<()>();
        let has_ended = Arc::new(AtomicBool::new(false));

        let its_cancel = cancel.clone();
        let its_end = has_ended.clone();
        let blocked = run(&cancel, move || {
            its_cancel.cancel();
            released.recv().unwrap();
            thread::sleep(3 * WAIT);
            its_end.store(true, SeqCst);
            Ok(())
        });
        assert!(matches!(blocked, Err(Error::Cancelled)));

        release.send(()).unwrap();
        let next = run(&Cancel::new(), move || Ok(has_ended.load(SeqCst)));
        assert!(next.unwrap());
    }
}
