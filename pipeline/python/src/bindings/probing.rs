//! `ggdit.probe`.

use ggdit::store::{self, Hub, Store};
use ggdit::{Cancel, Picture};
use pyo3::prelude::*;

use super::errors::{Result, to_json, worded};
use super::model::Model;
use super::request::Keywords;

/// The report on one file, as JSON.
#[pyfunction]
pub fn probe(py: Python<'_>, model: Model, keywords: Keywords) -> Result<String> {
    py.detach(|| {
        let options = model.options()?;
        let mut request = keywords.request(&Cancel::new())?;
        request.read_pictures(|path| Picture::open(path))?;
        let mut files = model.files()?;
        let file = store::open_header(&mut files, &Hub::from_env())?;

        // A LoRA may change the text encoder too.
        if !request.loras.is_empty() {
            let mut completed = files.clone();
            let store = Store::from_env().ok();
            let catalogue = store::catalogue_from_env()?;
            if store::discover(&mut completed, store.as_ref(), &catalogue, request.cfg).is_ok() {
                files = completed;
            }
        }

        let mut report = ggdit::probe(&file, &files, &request, &options)?;
        report.problem = report.problem.map(|problem| worded(&problem).into());
        to_json(&report)
    })
}
