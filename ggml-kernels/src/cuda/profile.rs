//! Timing launches by their events.

use super::driver::stream::Event;
use crate::Result;
use crate::gpu::profile::{KernelTime, add_up};

/// One launch between two events.
pub struct Timed {
    pub name: String,
    pub operations: f64,
    pub overlapped: bool,
    pub start: Event,
    pub end: Event,
}

/// Adds up the launches of each kernel, slowest kernel first. The device must be idle.
pub fn summarize(launches: Vec<Timed>) -> Result<Vec<KernelTime>> {
    let time = |launch: Timed| {
        Ok(KernelTime {
            seconds: launch.end.seconds_since(&launch.start)?,
            name: launch.name,
            launches: 1,
            operations: launch.operations,
            overlapped: launch.overlapped,
        })
    };
    Ok(add_up(
        launches.into_iter().map(time).collect::<Result<_>>()?,
    ))
}
