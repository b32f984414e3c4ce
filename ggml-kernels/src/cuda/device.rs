//! What every launcher works with: an open GPU, and the settings that choose its kernels.

use std::sync::{Arc, Mutex};

use super::driver::context::Context;
use super::driver::memory::{Allocation, Purpose};
use super::kept::Kept;
use super::modules::Modules;
use super::profile::Timed;
use super::staging::Staging;
use crate::cuda_plan::settings::Settings;
use crate::gpu::threads::lock;
use crate::{Error, Result};

/// Clones share everything, and may then be given other settings.
#[derive(Clone)]
pub struct Device {
    pub settings: Arc<Settings>,
    pub context: Arc<Context>,
    pub modules: Arc<Modules>,
    pub staging: Arc<Mutex<Staging>>,
    pub kept: Arc<Mutex<Kept>>,
    /// The launches so far, while a profile is being taken.
    pub profile: Arc<Mutex<Option<Vec<Timed>>>>,
}

impl Device {
    /// Opens a GPU with the best known settings for its kind.
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Context::open(ordinal)?;
        Ok(Self {
            settings: Arc::new(Settings::new(context.gpu.info.card())),
            modules: Arc::new(Modules::new(context.clone())),
            staging: Arc::default(),
            kept: Arc::default(),
            profile: Arc::default(),
            context,
        })
    }

    /// Memory for a tensor or for scratch.
    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        self.allocate_for(Purpose::Passing, bytes)
    }

    /// If the card is full, it first gives back the pools' spare pages, and then the kept matrices too.
    pub fn allocate_for(&self, purpose: Purpose, bytes: usize) -> Result<Allocation> {
        let attempt = || Allocation::new(&self.context, bytes, purpose);
        let is_full =
            |result: &Result<Allocation>| matches!(result, Err(Error::OutOfMemory { .. }));
        let mut result = attempt();
        if is_full(&result) {
            self.context.release_unused()?;
            result = attempt();
        }
        if is_full(&result) {
            lock(&self.kept).set_limit(0);
            result = attempt();
        }
        result
    }

    /// Scratch of `bytes`, unless that is 0.
    pub fn allocate_if_any(&self, bytes: usize) -> Result<Option<Allocation>> {
        (bytes > 0).then(|| self.allocate(bytes)).transpose()
    }
}
