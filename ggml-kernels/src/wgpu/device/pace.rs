//! How much arithmetic a submission may have.
//!
//! Windows resets a GPU that takes two seconds over one. A size that is safe for the slowest GPU of its kind leaves a large
//! one half idle, so it grows with the rate that the GPU is seen to keep up.

use std::time::Instant;

use crate::wgpu::plan::settings::SubmissionSize;

/// A twentieth of the watchdog's time, since one kernel may be ten times as slow as another.
const AIMED_SECONDS: f64 = 0.1;

#[derive(Default)]
pub struct Pace {
    /// In operations a second.
    rate: f64,
    /// When the first submission that is being timed was sent, and the operations since then.
    timed: Option<(Instant, f64)>,
}

impl Pace {
    pub fn most_operations(&self, size: SubmissionSize) -> f64 {
        (self.rate * AIMED_SECONDS).clamp(size.least, size.largest)
    }

    /// Takes in a submission that was `sent` and is known to be `done`. Any wait in between only lowers the rate.
    pub fn note(&mut self, operations: f64, sent: Instant, done: Instant) {
        let (start, sum) = self.timed.get_or_insert((sent, 0.0));
        *sum += operations;
        let seconds = done.duration_since(*start).as_secs_f64();
        if seconds >= 10.0 * AIMED_SECONDS {
            self.rate = *sum / seconds;
            self.timed = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn submissions_follow_the_rate_within_their_bounds() {
        let size = SubmissionSize {
            least: 1.0,
            largest: 8.0,
        };
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs_f64(seconds);
        let mut pace = Pace::default();
        pace.note(25.0, at(0.0), at(0.5));
        assert_eq!(pace.most_operations(size), 1.0);
        pace.note(25.0, at(0.25), at(1.0));
        assert_eq!(pace.most_operations(size), 5.0);
        pace.note(1000.0, at(1.0), at(2.0));
        assert_eq!(pace.most_operations(size), 8.0);
        pace.note(1.0, at(2.0), at(60.0));
        assert_eq!(pace.most_operations(size), 1.0);
    }
}
