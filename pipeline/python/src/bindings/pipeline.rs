//! A model that is open on a device.

use std::ops::ControlFlow;

use ggdit::store::{self, Component, Hub, Starter, Store};
use ggdit::{Cancel, Event, Request};
use pyo3::prelude::*;
use serde_json::json;

use super::errors::{ModelError, Result, to_json, worded};
use super::image::Image;
use super::model::Model;
use super::request::Keywords;
use super::worker::{self, Caller};

/// `ggdit.Pipeline` has the lock that lets one thread in at a time.
#[pyclass(module = "ggdit._native")]
pub struct Pipeline(ggdit::Pipeline);

#[pymethods]
impl Pipeline {
    #[new]
    fn new(model: Model, download: bool, listener: &Bound<'_, PyAny>) -> Result<Self> {
        worker::run(listener, |caller| {
            let options = model.options()?;
            let resolution = store::resolve(model.files()?, None, |store, starter, files| {
                install(store, starter, files, download, caller)
            })?;
            for found in &resolution.found {
                let note = format!("using {} as {}", found.path.display(), found.need);
                tell(caller, Event::Note(&note));
            }
            let pipeline = ggdit::Pipeline::open(&resolution.files, &options)?;
            remark_on(&pipeline, caller);
            Ok(Self(pipeline))
        })
    }

    /// The fields of `ggdit.ModelInfo`, as JSON.
    fn info(&self) -> String {
        let model = self.0.model();
        let info = json!({
            "name": model.name,
            "family": model.family,
            "variant": model.variant,
            "width": model.width,
            "height": model.height,
            "frames": model.frames,
            "steps": model.steps,
            "cfg": model.cfg,
            "device": self.0.device().device.to_string(),
        });
        info.to_string()
    }

    /// The plan, as JSON.
    fn plan(&mut self, py: Python<'_>, keywords: Keywords) -> Result<String> {
        py.detach(|| {
            let request = self.request(&keywords, &Cancel::new())?;
            to_json(&self.0.plan(&request)?)
        })
    }

    fn generate(&mut self, keywords: Keywords, listener: &Bound<'_, PyAny>) -> Result<Image> {
        worker::run(listener, |caller| {
            let request = self.request(&keywords, &caller.cancel)?;
            let image = self.0.generate_until(&request, &caller.cancel, |event| {
                tell(caller, event);
                ControlFlow::Continue(())
            })?;
            Ok(Image(image))
        })
    }
}

impl Pipeline {
    fn request(&self, keywords: &Keywords, cancel: &Cancel) -> Result<Request> {
        let mut request = keywords.request(cancel)?;
        self.0
            .read_pictures_until(&mut request, cancel, |path| Ok(path.into()))?;
        Ok(request)
    }
}

/// Takes a starter's files from Hugging Face's cache, and from the hub only if `may_download`.
fn install(
    store: &Store,
    starter: &Starter,
    files: &[Component],
    may_download: bool,
    caller: &Caller,
) -> Result<()> {
    let report = |file: &Component, progress| {
        if let store::Progress::Downloading { done, total, .. } = progress {
            let text = file.file_name();
            let fields = json!({ "kind": "download", "text": text, "done": done, "total": total });
            caller.tell(fields, None);
        }
        match caller.cancel.is_cancelled() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    };
    let mut hub = Hub::from_env();
    let downloads = store.take_from_cache(starter, files, &hub, report)?;
    if !downloads.is_empty() && !may_download {
        let Starter { name, licence, .. } = starter;
        let size = crate::install::total_size(&downloads);
        let refusal = format!(
            "{name} is not installed ({size}; licence: {licence}); \
             pass download=True to accept both, or run `ggdit install {name}`"
        );
        return Err(ModelError::new_err(refusal).into());
    }
    // The cache has given all that it can.
    hub.cache = None;
    store.install(starter, &downloads, &hub, report)?;
    Ok(())
}

/// What there is to say about the device and the files.
fn remark_on(pipeline: &ggdit::Pipeline, caller: &Caller) {
    let device = pipeline.device();
    let model = pipeline.model();
    for note in device.fallback.iter().chain(&model.notes) {
        tell(caller, Event::Note(note));
    }
    for warning in &device.warnings {
        tell(caller, Event::Warning(warning));
    }
    for warning in &model.warnings {
        tell(caller, Event::Warning(&worded(warning)));
    }
    if let Some(rival) = &model.rival_variant {
        let guess = &model.variant;
        let doubt =
            format!("{guess} is only a guess; if this is a {rival} model, set variant=\"{rival}\"");
        tell(caller, Event::Warning(&doubt));
    }
}

fn tell(caller: &Caller, event: Event<'_>) {
    let mut pixels = None;
    let fields = match event {
        Event::Warning(text) => json!({ "kind": "warning", "text": text }),
        Event::Note(text) => json!({ "kind": "note", "text": text }),
        Event::Stage(stage) => json!({ "kind": "stage", "text": stage }),
        Event::SecondPass => json!({ "kind": "second-pass" }),
        Event::Step {
            done,
            total,
            seconds,
            ..
        } => json!({ "kind": "step", "done": done, "total": total, "seconds": seconds }),
        Event::Tile { done, total, .. } => json!({ "kind": "tile", "done": done, "total": total }),
        Event::Preview(preview) => {
            pixels = Some(preview.pixels.clone());
            json!({ "kind": "preview", "size": [preview.width, preview.height] })
        }
        _ => return,
    };
    caller.tell(fields, pixels);
}
