//! Locks and threads, as the GPU backends use them.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

/// No state behind these locks is left inconsistent by a panic elsewhere.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread's result. If it panicked, so does the caller.
pub fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// The result of `work`, or `None` if it takes longer than `deadline`. Its thread is then left behind.
pub fn within<T: Send + 'static>(
    deadline: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (still_working, done) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _still_working = still_working;
        work()
    });
    match done.recv_timeout(deadline) {
        Err(RecvTimeoutError::Timeout) => None,
        _ => Some(thread.join().unwrap_or_else(|panic| resume_unwind(panic))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_never_ends_is_given_up() {
        assert_eq!(within(Duration::MAX, || 7), Some(7));
        let (_never_sends, receiver) = mpsc::channel::<()>();
        assert_eq!(within(Duration::ZERO, move || receiver.recv()), None);
    }
}
