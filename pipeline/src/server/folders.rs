//! Keeps the server's folders out of what its clients read.

use std::path::{MAIN_SEPARATOR, Path};

use super::refusal::Refusal;
use crate::store::Store;
use crate::{Kind, ModelFiles, Slot};

/// The folders of the files that an error, a warning or a note may name.
#[derive(Default)]
pub(super) struct Folders {
    /// Each ends in a separator. The longest is first, since one may be the start of another.
    prefixes: Vec<String>,
}

impl Folders {
    pub fn of(files: &ModelFiles) -> Self {
        let paths = Slot::ALL.iter().flat_map(|&slot| files.paths(slot));
        let paths = paths.chain(&files.preview_vae);
        Self::default().and(paths.map(AsRef::as_ref))
    }

    /// With those of every file that could have been chosen for the model. It reads the model folders.
    pub fn around(files: &ModelFiles) -> Self {
        let entries = files.all_folders().entries(Kind::ALL);
        let paths = entries.iter().map(|entry| entry.path.as_path());
        let store = Store::from_env().ok();
        Self::of(files)
            .and(paths)
            .and(store.as_ref().map(Store::root))
    }

    /// With the folders that hold `paths` too.
    pub fn and<'a>(mut self, paths: impl IntoIterator<Item = &'a Path>) -> Self {
        for folder in paths.into_iter().filter_map(Path::parent) {
            self.add(folder);
        }
        self
    }

    fn add(&mut self, folder: &Path) {
        let prefix = format!("{}{MAIN_SEPARATOR}", folder.display());
        // `.` and the root tell nothing.
        if folder.as_os_str().len() > 1 && !self.prefixes.contains(&prefix) {
            let longer = self
                .prefixes
                .partition_point(|other| other.len() >= prefix.len());
            self.prefixes.insert(longer, prefix);
        }
    }

    /// `text` with each file by its name alone, as in a picture's record.
    pub fn hide(&self, text: &str) -> String {
        let without = |text: String, prefix: &String| text.replace(prefix, "");
        self.prefixes.iter().fold(text.into(), without)
    }

    pub fn hide_in(&self, refusal: Refusal) -> Refusal {
        Refusal {
            message: self.hide(&refusal.message),
            ..refusal
        }
    }
}
