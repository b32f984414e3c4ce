//! Finds the files that a transformer needs and was not given.

use std::path::PathBuf;

use model_probe::starters::{Catalogue, Starter};
use model_probe::{Family, Kind, Need, Slot, TransformerRole, VaeForm};

use super::candidates::{Candidate, choose, probe_all};
use super::folder::Store;
use super::tokenizers;
use crate::error::missing_message;
use crate::load::examine;
use crate::load::sources::Components;
use crate::load::transformer::TransformerSource;
use crate::{Checkpoint, Error, Hint, ModelFiles, Result, StarterPart};

/// A file that [`discover`] took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// What it was taken for.
    pub need: Need,
    /// Where it is.
    pub path: PathBuf,
}

/// Completes `files` from the model's folder, the ComfyUI `models/` tree that it lies in or links
/// to, its other [folders](ModelFiles::folders), and `store`.
///
/// Files are probed, so any name will do. Among several that fit, `catalogue`'s sizes and names
/// decide. `cfg` is the scale of all the images to come, if that is known: at 1, no unconditional
/// transformer is looked for. A vision tower is taken if one fits, and is not missed if none does.
///
/// # Errors
/// If an encoder or a VAE is nowhere (a hint gives the starter that has it), or several fit
/// equally.
pub fn discover(
    files: &mut ModelFiles,
    store: Option<&Store>,
    catalogue: &Catalogue,
    cfg: Option<f32>,
) -> Result<Vec<Found>> {
    let model = files.open_model()?;
    let transformer = TransformerSource::open(&model, files)?;
    let family = transformer.files.family;
    let has_tower = |files: &ModelFiles| {
        Components::open(&model, files, &transformer).is_ok_and(|it| it.vision_tower.is_some())
    };
    let mut needs = match Components::open(&model, files, &transformer) {
        Err(Error::Missing { needs, .. }) => needs,
        Err(error) => return Err(error),
        Ok(_) => Vec::new(),
    };
    if let Some(role) = transformer.identity.second_transformer()
        && transformer.files.second.is_none()
        && !(role == TransformerRole::Unconditional && cfg == Some(1.0))
    {
        needs.push(Need::Transformer(role));
    }

    let installed = Installed::in_store(store);
    let starters: Vec<_> = catalogue
        .starters()
        .iter()
        .filter(|starter| starter.family == family)
        .collect();
    files.stored_tokenizers.install = tokenizers::smallest_install(&starters);
    // Another family's vocabulary can be of the same kind and have other tokens.
    for relative in installed
        .iter()
        .filter(|model| model.starter.family == family)
    {
        files
            .stored_tokenizers
            .paths
            .extend(relative.store.tokenizers(&relative.starter));
    }
    let tower = transformer
        .identity
        .vision_tower()
        .filter(|_| !has_tower(files));
    let sought: Vec<_> = needs.iter().copied().chain(tower).collect();
    if sought.is_empty() {
        return Ok(Vec::new());
    }
    let candidates = candidates(files, &sought, &installed, family);

    let mut found = Vec::new();
    let mut absent = Vec::new();
    for need in needs {
        match choose(need, &transformer, &candidates, catalogue)? {
            Some(path) => found.push(Found { need, path }),
            // Whether a second transformer is needed depends on the request, and its recipe says
            // so.
            None if need.kind() == Kind::Transformer => {}
            None => absent.push(need),
        }
    }
    if !absent.is_empty() {
        return Err(nowhere(model.name(), &absent, &starters));
    }

    for Found { need, path } in &found {
        files.add(need.slot(), path);
        // An encoder that another family's starter installed brings its tokenizer.
        let owner = installed
            .iter()
            .find(|model| model.paths(Slot::TextEncoder).contains(path));
        if let Some(owner) = owner.filter(|owner| owner.starter.family != family) {
            files
                .stored_tokenizers
                .paths
                .extend(owner.paths(Slot::Tokenizer));
        }
    }

    // An encoder that was just found may have its tower inside.
    if let Some(need) = tower.filter(|_| !has_tower(files))
        && let Ok(Some(path)) = choose(need, &transformer, &candidates, catalogue)
    {
        files.add(need.slot(), &path);
        found.push(Found { need, path });
    }
    Ok(found)
}

/// The files near the model, and those that are `installed`, which may meet one of `needs`.
fn candidates(
    files: &ModelFiles,
    needs: &[Need],
    installed: &[Installed<'_>],
    family: Family,
) -> Vec<Candidate> {
    let mut paths = nearby(files, needs);
    for model in installed {
        paths.extend(model.paths(Slot::TextEncoder));
        paths.extend(model.paths(Slot::Vae));
    }
    probe_all(paths, &files.model, family)
}

/// A tiny autoencoder for the previews of `files`, from its [folders](ModelFiles::all_folders).
pub fn discover_preview_vae(files: &ModelFiles) -> Option<PathBuf> {
    let model = model_probe::transformer(&files.open_model().ok()?).ok()?;
    let is_for_model = |path: &PathBuf| {
        let file = Checkpoint::open(path).ok()?;
        let (_, found) = model.check_component(&file, Kind::Vae).ok()?;
        // Previews must not fail for a file that nobody asked for.
        let loads = || examine::component(&file, &found).is_some_and(|bound| bound.is_ok());
        Some(found.vae_form == Some(VaeForm::Tiny) && loads())
    };
    let entries = files.all_folders().entries(&[Kind::Vae]).into_iter();
    let mut paths = entries.map(|entry| entry.path);
    paths.find(|path| is_for_model(path) == Some(true))
}

/// A model in the store.
struct Installed<'a> {
    store: &'a Store,
    starter: Starter,
}

impl<'a> Installed<'a> {
    /// A damaged record must not stop a model that has its files beside it.
    fn in_store(store: Option<&'a Store>) -> Vec<Self> {
        let Some(store) = store else {
            return Vec::new();
        };
        let starters = store.models().unwrap_or_default().into_iter();
        starters.map(|starter| Self { store, starter }).collect()
    }

    /// Its files for `slot` that are here.
    fn paths(&self, slot: Slot) -> Vec<PathBuf> {
        let paths = self.starter.files(slot).map(|file| self.store.path(file));
        paths.filter(|path| path.is_file()).collect()
    }
}

/// The error for `absent` needs, with the first of the family's `starters` that would meet them.
fn nowhere(model: &str, absent: &[Need], starters: &[&Starter]) -> Error {
    let meets = |starter: &Starter, need: &Need| match *need {
        Need::Vae(wanted) => starter
            .files(Slot::Vae)
            .any(|file| file.vae.is_none_or(|vae| vae == wanted)),
        Need::TextEncoder { .. } | Need::VisionTower { .. } | Need::Transformer(_) => true,
    };
    let mut message = missing_message(model, absent);
    message.cause += ", and nothing beside it or in the store fits";
    if let Some(starter) = starters
        .iter()
        .find(|starter| absent.iter().all(|need| meets(starter, need)))
    {
        message.hints.push(Hint::Install {
            starter: starter.name.clone(),
            part: StarterPart::Components,
        });
    }
    Error::Files(message)
}

/// The files in the model's folders that may meet one of `needs`, the nearest first.
fn nearby(files: &ModelFiles, needs: &[Need]) -> Vec<PathBuf> {
    let kinds: Vec<_> = needs.iter().map(|need| need.slot().kind()).collect();
    let entries = files.all_folders().entries(&kinds).into_iter();
    let paths = entries.map(|entry| entry.path);
    paths.filter(|path| path.is_file()).collect()
}
