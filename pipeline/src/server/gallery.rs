//! The output folder: its pictures with their settings, and their files. Nothing but its own ordinary
//! pictures is served: no link, hidden file or subfolder.

use std::fs;
use std::path::{Component, Path};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::extract::Request as Call;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use super::guard;
use super::job::to_json;
use super::listing::Listing;
use super::refusal::{Answer, Fault, Refusal};
use super::reply;
use super::state::{State, blocking};
use crate::media::{Size, alpha, png, record, still};
use crate::{Cancel, FileFormat, Picture, Result, Settings};

pub(super) const PREFIX: &str = "/outputs/";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const USUAL_PAGE: usize = 60;
const LONGEST_PAGE: usize = 200;
const THUMBNAIL_SIDE: u32 = 384;
const THUMBNAIL_QUALITY: u8 = 85;

/// A picture of the folder. They sort from the oldest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    /// In nanoseconds since 1970.
    modified: u128,
    name: String,
}

impl Entry {
    /// `None` unless `name` is a picture that may be served.
    fn find(folder: &Path, name: &str) -> Option<Self> {
        let parts: Vec<_> = Path::new(name).components().collect();
        // On Windows, a colon starts the name of a file's other stream.
        let has_stream = cfg!(windows) && name.contains(':');
        if parts != [Component::Normal(name.as_ref())] || name.starts_with('.') || has_stream {
            return None;
        }
        content_type(FileFormat::of_name(name.as_ref())?)?;
        let file = folder.join(name).symlink_metadata().ok()?;
        let modified = file.modified().ok()?.duration_since(UNIX_EPOCH);
        file.is_file().then(|| Self {
            modified: modified.unwrap_or_default().as_nanos(),
            name: name.into(),
        })
    }

    /// Where a page ends, which holds even if the picture is deleted. It needs no escaping.
    fn cursor(&self) -> String {
        format!("{}.{}", self.modified, URL_SAFE_NO_PAD.encode(&self.name))
    }

    fn from_cursor(cursor: &str) -> Option<Self> {
        let (modified, name) = cursor.split_once('.')?;
        Some(Self {
            modified: modified.parse().ok()?,
            name: String::from_utf8(URL_SAFE_NO_PAD.decode(name).ok()?).ok()?,
        })
    }
}

/// The value of `key` in the query of `uri`.
pub(super) fn query(uri: &Uri, key: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(uri.query()?.as_bytes());
    let (_, value) = pairs.find(|(own, _)| own == key)?;
    Some(value.into())
}

/// The path at which the picture `name` is served.
pub(super) fn url(name: &str) -> String {
    format!("{PREFIX}{}", utf8_percent_encode(name, ESCAPED))
}

/// What the page shows of the picture `name`. `settings` are those of its record.
pub(super) fn describe(
    name: &str,
    modified_seconds: u64,
    settings: Option<&Settings>,
    listing: &Listing,
) -> Value {
    let url = url(name);
    let mut models = listing.models.iter();
    let model = settings.and_then(|it| models.find(|model| model.file_name == it.model));
    let request = settings.map(|settings| {
        let mut request = settings.to_request();
        for lora in &mut request.loras {
            // 0.1.0 recorded a whole path.
            let name = lora
                .path
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string();
            let id = listing.lora(&name).map_or(&*name, |listed| &listed.id);
            lora.path = id.into();
        }
        to_json(&request)
    });
    json!({
        "name": name,
        "thumbnail": format!("{url}?thumbnail"),
        "url": url,
        "modified": modified_seconds,
        "width": settings.map(|settings| settings.width),
        "height": settings.map(|settings| settings.height),
        "frames": settings.and_then(|settings| settings.frames),
        "model": model.map(|model| &model.id),
        "request": request,
        // JavaScript's numbers cannot hold every seed.
        "seed_text": settings.map(|settings| settings.seed.to_string()),
    })
}

/// `GET /api/gallery`: a page of the pictures, from the newest.
pub(super) fn list(state: &State, head: &Parts) -> Answer {
    let length = match query(&head.uri, "limit").map(|text| text.parse()) {
        None => USUAL_PAGE,
        Some(Ok(length @ 1..=LONGEST_PAGE)) => length,
        Some(_) => {
            let problem = format!("`limit` must be a whole number from 1 to {LONGEST_PAGE}");
            return Err(Refusal::invalid("limit", problem));
        }
    };
    let before = query(&head.uri, "before").map(|cursor| {
        let problem = "`before` must be the `next` of an earlier page";
        Entry::from_cursor(&cursor).ok_or(Refusal::invalid("before", problem))
    });
    let before = before.transpose()?;

    let folder = &state.options.output_folder;
    // There is no folder until the first picture is saved.
    let files = folder.read_dir().into_iter().flatten().flatten();
    let mut entries: Vec<_> = files
        .filter_map(|file| Entry::find(folder, file.file_name().to_str()?))
        .filter(|entry| before.as_ref().is_none_or(|before| entry < before))
        .collect();
    entries.sort_unstable_by(|first, second| second.cmp(first));
    let next = (entries.len() > length).then(|| entries[length - 1].cursor());

    let listing = state.models.listing();
    let described = |entry: &Entry| {
        let settings = record::read(&folder.join(&entry.name)).ok();
        let seconds = (entry.modified / 1_000_000_000) as u64;
        describe(&entry.name, seconds, settings.as_ref(), &listing)
    };
    let pictures: Value = entries.iter().take(length).map(described).collect();
    Ok(reply::json(&json!({ "pictures": pictures, "next": next })))
}

/// `GET /outputs/NAME`, or with `?thumbnail` a small still of it.
pub(super) async fn file(state: Arc<State>, call: Call) -> Answer {
    let (parts, _) = call.into_parts();
    let name = parts.uri.path().strip_prefix(PREFIX).unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8_lossy().into_owned();
    let token = query(&parts.uri, "token").unwrap_or_default();
    state.guard.check_picture(&parts.headers, &name, &token)?;

    let is_thumbnail = query(&parts.uri, "thumbnail").is_some();
    let turn = match is_thumbnail {
        true => state.thumbnails.clone().acquire_owned().await.ok(),
        false => None,
    };
    blocking(move || {
        let _turn = turn;
        let not_found = || Fault::NotFound.because("the output folder has no such picture");
        let folder = &state.options.output_folder;
        let entry = Entry::find(folder, &name).ok_or_else(not_found)?;
        let version = format!("\"{}\"", entry.modified);
        if guard::text(&parts.headers, header::IF_NONE_MATCH.as_str()) == version {
            return Ok(StatusCode::NOT_MODIFIED.into_response());
        }

        let path = folder.join(&name);
        let bytes = match is_thumbnail {
            true => thumbnail(&path).ok(),
            false => fs::read(&path).ok(),
        };
        let bytes = bytes.ok_or_else(not_found)?;
        let content_type = FileFormat::of_bytes(&bytes).and_then(content_type);
        let headers = [
            (header::CONTENT_TYPE, content_type.ok_or_else(not_found)?),
            (header::CACHE_CONTROL, "private, no-cache"),
            (header::ETAG, &version),
        ];
        Ok((headers, bytes).into_response())
    })
    .await
}

fn content_type(format: FileFormat) -> Option<&'static str> {
    match format {
        FileFormat::Png => Some("image/png"),
        FileFormat::Jpeg => Some("image/jpeg"),
        FileFormat::WebP => Some("image/webp"),
        FileFormat::Mp4 | FileFormat::Gguf => None,
    }
}

/// A JPEG, or a PNG if the picture is transparent.
fn thumbnail(path: &Path) -> Result<Vec<u8>> {
    let picture = Picture::open(path)?;
    let whole = &picture.contents()?.pixels;
    let side = THUMBNAIL_SIDE.min(whole.width().max(whole.height()));
    let small = whole.thumbnail(side, side).into_rgba8();
    let size = Size::of(&small);
    let (pixels, coverage) = alpha::separate(small.into_raw(), 4, &Cancel::new())?;
    let frames = png::Frames {
        pixels: &pixels,
        alpha: coverage.as_deref(),
        icc_profile: None,
        size,
        fps: 1,
    };
    match frames.alpha {
        Some(_) => png::encode(&frames, None),
        None => still::jpeg(&frames, None, THUMBNAIL_QUALITY),
    }
}
