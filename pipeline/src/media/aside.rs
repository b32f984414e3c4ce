//! Work that cannot be interrupted, such as a codec's. It runs on a thread of its own, so that the
//! wait for it can be cancelled.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ggml_kernels::Cancel;

use crate::Result;

/// How long the waiting thread sleeps between looks at its flag.
const WAIT: Duration = Duration::from_millis(10);

type Output = Box<dyn Any + Send>;

/// Runs one piece of work at a time. What is cancelled goes on to its end unheeded, and the next
/// waits for that, so such work never piles up.
#[derive(Default)]
pub(crate) struct Aside {
    is_running: Arc<AtomicBool>,
}

impl Aside {
    /// What `work` returns, or [`Error::Cancelled`](crate::Error::Cancelled) as soon as `cancel` is set.
    pub fn run<T: Send + 'static>(
        &mut self,
        cancel: &Cancel,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A thread's code is large, and this way it is compiled once.
        let output = self.run_boxed(cancel, Box::new(|| Box::new(work())))?;
        *output.downcast().expect("it is what the work returned")
    }

    fn run_boxed(
        &mut self,
        cancel: &Cancel,
        work: Box<dyn FnOnce() -> Output + Send>,
    ) -> Result<Output> {
        self.wait(cancel)?;
        self.is_running.store(true, SeqCst);
        let is_running = self.is_running.clone();
        let waiter = thread::current();
        let thread = thread::spawn(move || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(work));
            is_running.store(false, SeqCst);
            waiter.unpark();
            outcome
        });
        self.wait(cancel)?;
        let outcome = thread.join().flatten();
        Ok(outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }

    /// Until no work is running.
    fn wait(&self, cancel: &Cancel) -> Result<()> {
        cancel.check()?;
        while self.is_running.load(SeqCst) {
            thread::park_timeout(WAIT);
            cancel.check()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Error;

    #[test]
    fn a_cancel_does_not_wait_for_the_work_and_the_next_work_does() {
        let mut aside = Aside::default();
        let cancel = Cancel::new();
        let (release, released) = mpsc::channel::<()>();
        let has_ended = Arc::new(AtomicBool::new(false));

        let its_cancel = cancel.clone();
        let its_end = has_ended.clone();
        let blocked = aside.run(&cancel, move || {
            its_cancel.cancel();
            released.recv().unwrap();
            thread::sleep(3 * WAIT);
            its_end.store(true, SeqCst);
            Ok(())
        });
        assert!(matches!(blocked, Err(Error::Cancelled)));

        release.send(()).unwrap();
        let next = aside.run(&Cancel::new(), move || Ok(has_ended.load(SeqCst)));
        assert!(next.unwrap());
    }
}
