//! Noticing work that the GPU dropped.
//!
//! Metal aborts a command buffer that times out or faults, and goes on with the next, and wgpu does not look. Stale
//! buffers would then become the picture. So there each compute pass ends by counting itself, and each download brings the
//! count along.

use std::sync::Arc;

use wgpu::BufferUsages;

use super::context::Context;
use super::launch::Launch;
use super::pipelines::{Pipeline, Pipelines};
use crate::Result;
use crate::wgpu::shaders::catalog;

pub struct Tally {
    pub pipeline: Arc<Pipeline>,
    pub launch: Launch,
    /// It holds one word.
    pub counter: wgpu::Buffer,
    /// What that word will be once everything so far is done.
    pub expected: u32,
}

impl Tally {
    pub fn new(context: &Context, pipelines: &Pipelines) -> Result<Self> {
        let counter =
            context.create_own_buffer(4, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let launch = Launch::new(catalog::tally()).buffer("passes", &counter);
        Ok(Self {
            pipeline: pipelines.get(context, &launch.shader)?,
            launch,
            counter,
            expected: 0,
        })
    }
}
