//! Checks a batch, and then makes its images.

use std::ops::ControlFlow;
use std::path::Path;
use std::thread;

use super::check::Checker;
use super::claims::Claims;
use super::entry::{Entry, Line, Origin};
use super::events::{BatchEvent, Summary};
use super::layout::{BatchOptions, Layout, Wanted};
use super::resume::{self, Found};
use super::time_left::{self, Clock};
use super::writer::{self, Outbox, Parcel};
use crate::error::refuse;
use crate::runtime::joined;
use crate::{Cancel, Error, Image, Pipeline, Request, Result, Settings};

/// Lines, and the request that gives whatever they leave out.
#[derive(Debug)]
pub struct Batch {
    lines: Vec<Line>,
    layout: Layout,
    claims: Claims,
}

impl Batch {
    /// Checks the names of the outputs and the preview. Seeds count up from `base`'s, which is drawn now if there is none.
    ///
    /// A picture of `base` that is only a name is a path.
    pub fn new(lines: Vec<Line>, base: Request, options: BatchOptions) -> Result<Self> {
        let layout = Layout::new(base, options)?;
        let claims = Claims::new(&lines, &layout)?;
        Ok(Self {
            lines,
            layout,
            claims,
        })
    }

    /// Reads and checks what the images have in common, and gives the settings of a first line that
    /// adds nothing.
    pub fn settings(&mut self, pipeline: &Pipeline) -> Result<Settings> {
        let Layout {
            base,
            options,
            first_seed,
            ..
        } = &mut self.layout;
        pipeline.read_pictures(base, |name| Ok(name.into()))?;
        *base = pipeline.locate_loras(base)?;
        let mut request = base.clone();
        request.seed = Some(*first_seed);
        // These may be waiting for each line's own picture.
        if options.from_file && request.image.is_none() {
            request.strength = None;
            request.mask = None;
            request.outpaint = None;
        }
        if options.from_file && request.upscale.is_none() {
            request.upscale_strength = None;
        }
        if options.from_file && request.control_image.is_none() {
            request.control_scale = None;
        }
        pipeline.settings(&request)
    }

    /// Checks every line, and then makes and saves the images. Setting `cancel` stops it, as a failed
    /// write does. An image that is finished by then is still saved.
    ///
    /// `saved` is called on the writing thread, with each image and its path, while the next image
    /// runs.
    pub fn run<E: From<Error> + Send>(
        mut self,
        pipeline: &mut Pipeline,
        cancel: &Cancel,
        mut observer: impl FnMut(BatchEvent<'_>),
        saved: impl FnMut(&Image, &Path) -> Result<(), E> + Send,
    ) -> Result<Summary, E> {
        let base = &mut self.layout.base;
        pipeline.read_pictures_until(base, cancel, |name| Ok(name.into()))?;
        self.settings(pipeline)?;
        let Self {
            lines,
            layout,
            claims,
        } = self;
        layout.outputs.create_folder()?;
        let (outbox, writer) = writer::channel();
        thread::scope(|scope| {
            let writer = scope.spawn(|| writer.run(saved).inspect_err(|_| cancel.cancel()));
            let run = Run {
                layout: &layout,
                claims: &claims,
                pipeline,
                cancel,
                observer: &mut observer,
                outbox,
                total: lines.len() as u64 * layout.options.count,
                has_told_a_plan: false,
                clock: Clock::default(),
                work_left: 0.0,
                summary: Summary::default(),
            };
            let summary = run.check_and_make(lines);
            joined(writer)?;
            Ok(summary?)
        })
    }
}

/// A line that has passed its checks.
struct Checked {
    position: u64,
    origin: Origin,
    entry: Entry,
    work: f64,
}

struct Run<'a> {
    layout: &'a Layout,
    claims: &'a Claims,
    pipeline: &'a mut Pipeline,
    cancel: &'a Cancel,
    observer: &'a mut dyn FnMut(BatchEvent<'_>),
    outbox: Outbox,
    total: u64,
    has_told_a_plan: bool,
    clock: Clock,
    /// Of the images that have not begun.
    work_left: f64,
    summary: Summary,
}

impl Run<'_> {
    fn check_and_make(mut self, lines: Vec<Line>) -> Result<Summary> {
        let checked = self.check(lines)?;
        let mut work_left: f64 = checked.iter().map(|line| line.work).sum();
        for line in checked {
            self.work_left = work_left;
            work_left -= line.work;
            (self.observer)(BatchEvent::Line(line.origin));
            if let Err(error) = self.make_line(&line) {
                self.fail(line.origin, error)?;
            }
        }
        self.summary.failed.sort();
        Ok(self.summary)
    }

    /// The sound lines that have an image in this shard.
    fn check(&mut self, lines: Vec<Line>) -> Result<Vec<Checked>> {
        let mut checker = Checker::new(self.layout, self.claims, self.cancel);
        let mut checked = Vec::new();
        for (position, Line { origin, entry, .. }) in (0..).zip(lines) {
            if self.layout.own_places(position).next().is_none() {
                continue;
            }
            let outcome = entry.and_then(|entry| {
                let work = checker.check(self.pipeline, position, origin, &entry)?;
                Ok(Checked {
                    position,
                    origin,
                    entry,
                    work,
                })
            });
            match outcome {
                Ok(line) => checked.push(line),
                Err(error) => self.fail(origin, error)?,
            }
        }
        Ok(checked)
    }

    /// Returns `error` if it ends the batch.
    fn fail(&mut self, origin: Origin, error: Error) -> Result<()> {
        if !(self.layout.options.from_file && error.kind().spoils_only_its_request()) {
            return Err(error);
        }
        (self.observer)(BatchEvent::Failed(origin, &error));
        self.summary.failed.push(origin);
        Ok(())
    }

    fn make_line(&mut self, line: &Checked) -> Result<()> {
        let mut request = self.request(line)?;
        let settings = self.pipeline.settings(&request)?;
        for place in self.layout.own_places(line.position) {
            self.cancel.check()?;
            let mut image = self.layout.wanted(&line.entry, place)?;
            if self.layout.options.skip_existing && self.resume(&mut image, &settings) {
                self.summary.skipped += 1;
                continue;
            }
            request.seed = Some(image.seed);
            self.make_image(&request, &settings, image)?;
            self.summary.made += 1;
        }
        Ok(())
    }

    /// The line's request, once the earlier images that it takes are written.
    fn request(&mut self, line: &Checked) -> Result<Request> {
        let mut request = line.entry.request(&self.layout.base)?;
        self.pipeline
            .read_pictures_until(&mut request, self.cancel, |name| {
                let Some(earlier) = self.claims.earlier(line.origin, name) else {
                    return Ok(name.into());
                };
                match self.outbox.wait_for(earlier.place)? {
                    Some(path) => Ok(path),
                    None => refuse!(
                        Prompts,
                        "{name} is the output of {}, which gives no image",
                        earlier.origin
                    ),
                }
            })?;
        self.pipeline.locate_loras(&request)
    }

    /// Returns whether an earlier run has made `image`. If not, keeps it off any other.
    fn resume(&mut self, image: &mut Wanted, settings: &Settings) -> bool {
        match resume::look(image, settings) {
            Found::Image(path) => {
                (self.observer)(BatchEvent::Skipped(&path));
                if self.claims.is_taken(image.place) {
                    self.outbox.found(image.place, path);
                }
                return true;
            }
            Found::Remains(path) => {
                image.destination.path = path;
                image.destination.replaces = true;
            }
            Found::Nothing => {
                image.destination.replaces = false;
                if image.destination.path.exists() {
                    (self.observer)(BatchEvent::Kept(&image.destination.path));
                }
            }
        }
        false
    }

    fn make_image(&mut self, request: &Request, settings: &Settings, wanted: Wanted) -> Result<()> {
        (self.observer)(BatchEvent::Image {
            number: wanted.place + 1,
            total: self.total,
        });
        let plan = self.pipeline.plan_until(request, self.cancel)?;
        if !self.has_told_a_plan && plan.is_constrained() {
            self.has_told_a_plan = true;
            (self.observer)(BatchEvent::ShortOfMemory(&plan));
        }
        self.work_left -= time_left::work(settings);
        self.clock.begin(settings, &plan, self.work_left);
        // An estimate is not worth failing for. If the device is at fault, the run will say so.
        self.clock
            .expect_rate(|operations| self.pipeline.expected_rate(operations).ok());
        if let Some(left) = self.clock.left() {
            (self.observer)(BatchEvent::TimeLeft(left));
        }

        let mut image = self
            .pipeline
            .generate_until(request, self.cancel, |event| {
                if let Some(left) = self.clock.follow(event) {
                    (self.observer)(BatchEvent::TimeLeft(left));
                }
                (self.observer)(BatchEvent::Progress(event));
                ControlFlow::Continue(())
            })?;
        self.clock.finish(&image.seconds);

        let options = &self.layout.options;
        image.has_metadata = options.has_metadata;
        self.outbox.send(Parcel {
            image,
            destination: options.writes_files.then_some(wanted.destination),
            awaited: self.claims.is_taken(wanted.place).then_some(wanted.place),
        })
    }
}
