//! Checks every line of a batch before its first image.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use image::{GrayImage, Luma};

use super::claims::Claims;
use super::entry::{Entry, Origin};
use super::layout::{Layout, Wanted};
use super::resume::{self, Found};
use super::time_left;
use crate::error::refuse;
use crate::media::Size;
use crate::{Cancel, FileFormat, Picture, Pipeline, Request, Result, Settings};

pub(super) struct Checker<'a> {
    layout: &'a Layout,
    claims: &'a Claims,
    cancel: &'a Cancel,
    /// Of the images that later lines take, by place.
    sizes: HashMap<u64, Size>,
    /// What is known to fit the memory.
    fitting: HashSet<Demand>,
    /// The folders in which a file of a format is known to be possible.
    writable: HashSet<(PathBuf, FileFormat)>,
}

/// What decides most of an image's memory.
#[derive(PartialEq, Eq, Hash)]
struct Demand {
    size: Size,
    /// See [`Settings::base_width`].
    base_width: Option<usize>,
    frames: Option<usize>,
    pictures: usize,
    is_outpainted: bool,
    /// The width and the height of each.
    references: Vec<(usize, usize)>,
    reference_size: Option<usize>,
}

impl<'a> Checker<'a> {
    pub fn new(layout: &'a Layout, claims: &'a Claims, cancel: &'a Cancel) -> Self {
        Self {
            layout,
            claims,
            cancel,
            sizes: HashMap::new(),
            fitting: HashSet::new(),
            writable: HashSet::new(),
        }
    }

    /// Checks the line at `position`, and returns the [work](time_left::work) of its missing images.
    pub fn check(
        &mut self,
        pipeline: &mut Pipeline,
        position: u64,
        origin: Origin,
        entry: &Entry,
    ) -> Result<f64> {
        let mut request = entry.request(&self.layout.base)?;
        self.stand_in_for_earlier_images(&mut request, origin)?;
        pipeline.read_pictures_until(&mut request, self.cancel, |name| Ok(name.into()))?;
        let request = pipeline.locate_loras(&request)?;
        let settings = pipeline.check(&request)?;

        let mut missing = 0;
        let mut taken = Vec::new();
        for place in self.layout.own_places(position) {
            self.cancel.check()?;
            let image = self.layout.wanted(entry, place)?;
            missing += u64::from(self.check_image(&image, &settings)?);
            taken.extend(self.claims.is_taken(place).then_some(place));
        }
        let demand = Demand {
            size: settings.size(),
            base_width: settings.base_width,
            frames: settings.frames,
            pictures: request.pictures().count(),
            is_outpainted: settings.outpaint.is_some(),
            references: request
                .references
                .iter()
                .filter_map(Picture::size)
                .collect(),
            reference_size: settings.reference_size,
        };
        if missing > 0 && !self.fitting.contains(&demand) {
            pipeline.plan_until(&request, self.cancel)?;
            self.fitting.insert(demand);
        }
        self.sizes
            .extend(taken.into_iter().map(|place| (place, settings.size())));
        Ok(missing as f64 * time_left::work(&settings))
    }

    /// An image that is yet to be made is checked as a white picture of its size.
    fn stand_in_for_earlier_images(&self, request: &mut Request, origin: Origin) -> Result<()> {
        request.read_pictures(|name| {
            let Some(earlier) = self.claims.earlier(origin, name) else {
                return Ok(Picture::unread(name));
            };
            let maker = earlier.origin;
            if !self.layout.options.shard.has(earlier.place) {
                refuse!(
                    Prompts,
                    "{name} is the output of {maker}, which another shard makes; run these lines unsharded"
                );
            }
            let Some(size) = self.sizes.get(&earlier.place) else {
                refuse!(Prompts, "{name} is the output of {maker}, which gives no image");
            };
            let white = GrayImage::from_pixel(size.width as u32, size.height as u32, Luma([255]));
            Ok(Picture::made(name, white.into(), None))
        })
    }

    /// Returns whether it is to be made.
    fn check_image(&mut self, image: &Wanted, settings: &Settings) -> Result<bool> {
        let options = &self.layout.options;
        if !options.writes_files {
            return Ok(true);
        }
        let destination = &image.destination;
        destination.check_format(settings)?;
        let replaced = match options.skip_existing.then(|| resume::look(image, settings)) {
            Some(Found::Image(_)) => return Ok(false),
            Some(Found::Remains(path)) => Some(path),
            Some(Found::Nothing) => None,
            None => destination.replaces.then(|| destination.path.clone()),
        };
        let guard = &self.claims.guard;
        if let Some(path) = &replaced {
            guard.check_replacing(path, destination.format)?;
        }

        let path = replaced.as_ref().unwrap_or(&destination.path);
        let folder = (path.with_file_name(""), destination.format);
        if path.is_symlink() || !self.writable.contains(&folder) {
            guard.check_creating(path, destination.format)?;
            self.writable.insert(folder);
        }
        Ok(true)
    }
}
