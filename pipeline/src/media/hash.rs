//! SHA-256, by which a record names a picture and by which model sites know a model.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use ring::digest::{Context, SHA256};

/// The hash of a larger file is kept on the disk, since it takes longer than an image may.
const LARGE_BYTES: u64 = 100_000_000;
const HEX_DIGITS: usize = 64;
const PICTURE_PREFIX: &str = "sha256:";

/// A file's hash, once one thread has worked it out for all that ask.
type Pending = Arc<OnceLock<Option<String>>>;

/// By a file's path, length and time.
static KNOWN: Mutex<BTreeMap<String, Pending>> = Mutex::new(BTreeMap::new());

/// In lower-case hexadecimal, with the number of bytes that were read.
fn read_all(source: &mut dyn Read) -> io::Result<(String, u64)> {
    let mut source = BufReader::with_capacity(1 << 18, source);
    let mut context = Context::new(&SHA256);
    let mut total = 0;
    while let chunk @ [_, ..] = source.fill_buf()? {
        context.update(chunk);
        let len = chunk.len();
        source.consume(len);
        total += len as u64;
    }
    let digest = context.finish();
    let digits = digest.as_ref().iter().map(|byte| format!("{byte:02x}"));
    Ok((digits.collect(), total))
}

/// `sha256:HASH+BYTES`. With the length, a search of a folder need not read every file.
pub(super) fn of_picture(source: &mut dyn Read) -> io::Result<String> {
    let (hash, bytes) = read_all(source)?;
    Ok(format!("{PICTURE_PREFIX}{hash}+{bytes}"))
}

pub(crate) fn is_of_picture(name: &str) -> bool {
    name.starts_with(PICTURE_PREFIX)
}

/// The file in `folder` for which [`of_picture`] gives `hash`.
pub(super) fn find_picture(hash: &str, folder: &Path) -> Option<PathBuf> {
    let bytes: u64 = hash.rsplit_once('+')?.1.parse().ok()?;
    let is_it = |path: &PathBuf| {
        let has_its_length = |file: fs::Metadata| file.is_file() && file.len() == bytes;
        let own_hash = || of_picture(&mut File::open(path)?);
        path.metadata().is_ok_and(has_its_length) && own_hash().is_ok_and(|own| own == hash)
    };
    let entries = Path::new(".").join(folder).read_dir().ok()?.flatten();
    let paths = entries.map(|entry| folder.join(entry.file_name()));
    paths.filter(is_it).min()
}

/// The hash of the file at `path`, which is read only once while it stays the same. `None` for a
/// folder, or if it cannot be read.
pub(crate) fn of_file(path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
    let key = format!("{path:?} {} {:?}", file.len(), file.modified().ok()?);
    let pending = {
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry(key.clone()).or_default().clone()
    };
    let folder = kept_folder().filter(|_| file.len() > LARGE_BYTES);
    let work_out = || kept_or_read(&path, &key, folder.as_deref());
    pending.get_or_init(work_out).clone()
}

/// The hash that `folder` has under `key`, or else that of the file, which is then kept there.
fn kept_or_read(path: &Path, key: &str, folder: Option<&Path>) -> Option<String> {
    let (name, _) = read_all(&mut key.as_bytes()).ok()?;
    let kept = folder.and_then(|folder| fs::read_to_string(folder.join(&name)).ok());
    if let Some(hash) = kept.filter(|hash| hash.len() == HEX_DIGITS) {
        return Some(hash);
    }
    let (hash, _) = read_all(&mut File::open(path).ok()?).ok()?;
    if let Some(folder) = folder {
        // If it cannot be kept, the next run only takes longer.
        let _ = fs::create_dir_all(folder).and_then(|()| fs::write(folder.join(name), &hash));
    }
    Some(hash)
}

#[cfg(any(feature = "cuda", feature = "store", feature = "wgpu"))]
fn kept_folder() -> Option<PathBuf> {
    Some(crate::home::folder()?.join("hashes"))
}

#[cfg(not(any(feature = "cuda", feature = "store", feature = "wgpu")))]
fn kept_folder() -> Option<PathBuf> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn a_kept_hash_spares_the_reading_and_a_changed_file_is_read_again() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let kept = folder.path().join("hashes");
        fs::write(&path, "abc").unwrap();
        assert_eq!(of_file(&path).unwrap(), OF_ABC);
        assert_eq!(kept_or_read(&path, "key", Some(&kept)).unwrap(), OF_ABC);

        fs::write(&path, "abcd").unwrap();
        assert_eq!(kept_or_read(&path, "key", Some(&kept)).unwrap(), OF_ABC);
        assert_ne!(of_file(&path).unwrap(), OF_ABC);
        assert_eq!(of_file(folder.path()), None);
    }
}
