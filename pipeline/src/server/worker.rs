//! The thread that runs the jobs, one at a time.

use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::{fs, thread};

use super::fields;
use super::folders::Folders;
use super::job::{Background, Job, Made, MadeFile, Output, Previews, Update};
use super::models::{Models, lock};
use super::options::ServerEvent;
use super::queue::{Client, Entry, Progress, Queue};
use super::refusal::{Answer, Fault};
use crate::batch::{Clock, slug, work};
use crate::media::aside;
use crate::media::{alpha, writes};
use crate::request::image::check_format;
use crate::{
    Cancel, Error, Event, FileFormat, Image, MaskMode, Pipeline, Request, Result, Settings,
    check_writable,
};

pub(super) struct Worker<'a> {
    pub queue: &'a Queue,
    pub models: &'a Models,
    pub output_folder: &'a Path,
    pub observer: &'a mut (dyn FnMut(ServerEvent<'_>) + Send),
    /// The names of the models whose files are hashed, or being hashed.
    pub hashed: Vec<String>,
}

/// A job that is running.
struct Run<'a> {
    job: &'a Job,
    cancel: &'a Cancel,
    client: &'a Client,
    queue: &'a Queue,
    folders: &'a Folders,
    clock: Clock,
    /// Of the image that is being made, from 0.
    index: usize,
    progress: Progress,
    previews_sent: usize,
}

impl Worker<'_> {
    /// Until the queue is closed.
    pub fn work(&mut self) {
        while let Some(entry) = self.queue.begin() {
            let attempt = panic::catch_unwind(AssertUnwindSafe(|| self.run(&entry)));
            let outcome = attempt.unwrap_or_else(|_| {
                Err(Fault::Server.because("the job met a fault in ggdit; please report it"))
            });
            let last = match outcome {
                Ok(()) => Update::Done,
                Err(refusal) => {
                    if refusal.fault == Fault::Cancelled {
                        (self.observer)(ServerEvent::Cancelled);
                    } else if refusal.is_the_servers() {
                        (self.observer)(ServerEvent::Failed(&refusal.message));
                        // Whatever went wrong, the next job is to start afresh.
                        self.models.close(&entry.job.model.id);
                    }
                    Update::Failed(refusal)
                }
            };
            // A client that asks again at once is to find its place free.
            self.queue.end();
            drop(entry.place);
            entry.client.send(last);
        }
    }

    fn run(&mut self, entry: &Entry) -> Answer<()> {
        entry.client.send(Update::Started);
        let listed = &entry.job.model;
        let mut model = self.models.get_to_run(listed)?;
        // A file that was written anew since the last job, as by a trainer, is opened anew.
        if lock(&model.pipeline).verified().check_unchanged().is_err() {
            self.models.close(&listed.id);
            model = self.models.get_to_run(listed)?;
        }
        let pipeline = &mut *lock(&model.pipeline);
        let loras = entry.job.request.loras.iter().map(|lora| &*lora.path);
        let folders = Folders::of(pipeline.files()).and(loras.chain([self.output_folder]));
        self.make_all(entry, pipeline, &folders)
            .map_err(|refusal| folders.hide_in(refusal))
    }

    fn make_all(
        &mut self,
        entry: &Entry,
        pipeline: &mut Pipeline,
        folders: &Folders,
    ) -> Answer<()> {
        let job = &entry.job;

        // All that can be refused is, before the first step.
        let mut request = self.read_request(job, pipeline, &entry.cancel)?;
        if job.output.background == Background::Transparent {
            ask_for_transparency(&mut request, pipeline, &entry.client);
        }
        let settings = pipeline.check(&request)?;
        fields::check_size(&request, &settings, job.count)?;
        check_format(&settings, "the reply".as_ref(), job.output.format).map_err(|error| {
            Fault::Invalid
                .because(error.to_string())
                .of("output_format")
        })?;
        if job.output.is_saved {
            self.check_output_folder()?;
        }
        let plan = pipeline.plan_until(&request, &entry.cancel)?;
        self.hash_files(&job.model.id, &settings);

        entry.client.send(Update::Accepted);
        for note in &job.notes {
            entry.client.send(Update::Note(note.clone()));
        }
        let mut run = Run {
            job,
            cancel: &entry.cancel,
            client: &entry.client,
            queue: self.queue,
            folders,
            clock: Clock::default(),
            index: 0,
            progress: Progress::default(),
            previews_sent: 0,
        };
        for index in 0..job.count {
            request.seed = Some(settings.seed.wrapping_add(index as u64));
            let later = (job.count - 1 - index) as f64;
            run.clock.begin(&settings, &plan, later * work(&settings));
            let image = run.generate(pipeline, &request, index)?;

            let model = &job.model.id;
            (self.observer)(ServerEvent::Made {
                model,
                image: &image,
            });
            let made = self.finish(job, index, image, &entry.cancel)?;
            entry.client.send(Update::Image(made.into()));
        }
        Ok(())
    }

    /// The job's request, with its pictures decoded.
    fn read_request(&self, job: &Job, pipeline: &Pipeline, cancel: &Cancel) -> Result<Request> {
        let mut request = job.request.clone();
        request.previews = job.previews != Previews::Spread(0);
        let room = pipeline.runtime().room_for_pictures(cancel)?;
        let uploads = job.uploads.clone();
        let mut request = aside::run(cancel, move || {
            uploads.read_into(&mut request, room)?;
            Ok(request)
        })?;
        if let Some(mask) = &request.mask
            && mask.contents()?.survey_until(cancel)?.has_transparency()
            && job.erased_is_repainted
        {
            request.mask_mode.get_or_insert(MaskMode::Transparent);
        }
        Ok(request)
    }

    fn check_output_folder(&self) -> Result<()> {
        let folder = self.output_folder;
        fs::create_dir_all(folder).map_err(Error::writing(folder))?;
        check_writable(folder.join("image.png"))
    }

    /// A picture records its model's hash. That is worked out while the model's first image runs,
    /// and not when it is ready to be sent.
    fn hash_files(&mut self, id: &str, settings: &Settings) {
        if !self.hashed.iter().any(|hashed| hashed == id) {
            self.hashed.push(id.into());
            let settings = settings.clone();
            thread::spawn(move || settings.recorded());
        }
    }

    fn finish(
        &mut self,
        job: &Job,
        index: usize,
        mut image: Image,
        cancel: &Cancel,
    ) -> Result<Made> {
        let output = job.output;
        let (bytes, image) = aside::run(cancel, move || Ok((encode(&mut image, output)?, image)))?;
        let file = match output.is_saved {
            true => MadeFile::Saved(self.save(&image.settings, output.format, &bytes)?),
            false => MadeFile::Bytes(bytes.into()),
        };
        Ok(Made {
            index,
            file,
            settings: image.settings.recorded(),
            model: job.model.id.clone(),
            is_transparent: image.alpha.is_some(),
            seconds: image.seconds.total,
        })
    }

    /// Under the name that the command would give it, which is returned. No file is replaced.
    fn save(&self, settings: &Settings, format: FileFormat, bytes: &[u8]) -> Result<String> {
        let extension = match format {
            FileFormat::Jpeg => "jpg",
            FileFormat::WebP => "webp",
            _ => "png",
        };
        let name = format!("{}-{}.{extension}", slug(&settings.prompt), settings.seed);
        // The error is logged, so it has the folder's name and not the prompt's words.
        let path = writes::create(&self.output_folder.join(name), bytes)
            .map_err(Error::writing(self.output_folder))?;
        Ok(path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into())
    }
}

/// The file of `image`, which loses its alpha if that is to be opaque.
fn encode(image: &mut Image, output: Output) -> Result<Vec<u8>> {
    let is_opaque = output.background == Background::Opaque || output.format == FileFormat::Jpeg;
    if let Some(coverage) = image.alpha.take_if(|_| is_opaque) {
        alpha::flatten(&mut image.pixels, &coverage);
    }
    match (output.format, output.jpeg_quality) {
        (FileFormat::Jpeg, Some(quality)) => image.to_jpeg(quality),
        (format, _) => image.encode(format),
    }
}

fn ask_for_transparency(request: &mut Request, pipeline: &Pipeline, client: &Client) {
    let recipe = pipeline.verified().recipe();
    match recipe.transparent_prompt(&request.prompt) {
        Some(prompt) => request.prompt = prompt,
        None => client.send(Update::Note("this model paints no transparency".into())),
    }
}

impl Run<'_> {
    fn generate(
        &mut self,
        pipeline: &mut Pipeline,
        request: &Request,
        index: usize,
    ) -> Result<Image> {
        self.index = index;
        self.previews_sent = 0;
        let image = pipeline.generate_until(request, self.cancel, |event| {
            self.follow(event);
            ControlFlow::Continue(())
        })?;
        self.clock.finish(&image.seconds);
        Ok(image)
    }

    fn follow(&mut self, event: Event<'_>) {
        let index = self.index;
        let seconds_left = self.clock.follow(event).map(|left| left.as_secs_f64());
        let update = match event {
            Event::Stage(stage) => Update::Stage { index, stage },
            // Each image would say the same.
            Event::Warning(text) if index == 0 => Update::Warning(self.folders.hide(text)),
            Event::Note(text) if index == 0 => Update::Note(self.folders.hide(text)),
            Event::Step { done, total, .. } => {
                let images = index as f64 + done as f64 / total as f64;
                self.progress = Progress {
                    share: images / self.job.count as f64,
                    step: done,
                    steps: total,
                    seconds_left: seconds_left.unwrap_or_default(),
                };
                self.queue.advance(self.progress);
                Update::Step {
                    index,
                    done,
                    total,
                    seconds_left,
                }
            }
            Event::Preview(preview) if self.is_preview_due() => {
                let Ok(png) = preview.to_png() else { return };
                self.previews_sent += 1;
                Update::Preview {
                    index,
                    width: preview.width,
                    height: preview.height,
                    png: png.into(),
                }
            }
            _ => return,
        };
        self.client.send(update);
    }

    fn is_preview_due(&self) -> bool {
        let Progress { step, steps, .. } = self.progress;
        match self.job.previews {
            Previews::EachStep => true,
            // With three, they come after a quarter, a half and three quarters of the steps.
            Previews::Spread(count) => {
                let next = self.previews_sent + 1;
                next <= count && step * (count + 1) >= next * steps
            }
        }
    }
}
