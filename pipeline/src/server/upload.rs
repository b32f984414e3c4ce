//! A request's pictures. They wait in the queue as files, and are decoded when their job runs.

use axum::body::Bytes;

use super::form::Form;
use super::limits::{ALL_UPLOAD_PIXELS, UPLOAD_PIXELS, UPLOADS};
use super::refusal::{Answer, Fault, Refusal};
use crate::{Picture, Request, Result};

#[derive(Clone, Default)]
pub(super) struct Uploads {
    /// Each under the name of the [unread](Picture::unread) picture that stands for it.
    files: Vec<(String, Bytes)>,
    pixels: u64,
}

impl Uploads {
    /// Takes the pictures of `field`, once their headers are within the limits.
    pub fn take_all(&mut self, form: &mut Form, field: &'static str) -> Answer<Vec<Picture>> {
        let files = form.pictures(field)?;
        let is_list = files.len() > 1;
        let mut pictures = Vec::new();
        for (index, bytes) in files.into_iter().enumerate() {
            let name = match is_list {
                true => format!("{field}[{index}]"),
                false => field.into(),
            };
            self.check(&name, &bytes)
                .map_err(|refusal| refusal.of(field))?;
            pictures.push(Picture::unread(&name));
            self.files.push((name, bytes));
        }
        Ok(pictures)
    }

    pub fn take_one(&mut self, form: &mut Form, field: &'static str) -> Answer<Option<Picture>> {
        let mut pictures = self.take_all(form, field)?;
        if pictures.len() > 1 {
            let problem = format!("`{field}` takes one picture");
            return Err(Refusal::invalid(field, problem));
        }
        Ok(pictures.pop())
    }

    fn check(&mut self, name: &str, bytes: &[u8]) -> Answer<()> {
        let size = Picture::stored_size(name, bytes)?;
        let pixels = size.area() as u64;
        self.pixels += pixels;
        let problem = if pixels > UPLOAD_PIXELS {
            let megapixels = UPLOAD_PIXELS / 1_000_000;
            format!("{name} is {size}, over the limit of {megapixels} megapixels; scale it down")
        } else if self.pixels > ALL_UPLOAD_PIXELS {
            let megapixels = ALL_UPLOAD_PIXELS / 1_000_000;
            format!("the pictures are over the limit of {megapixels} megapixels together")
        } else if self.files.len() == UPLOADS {
            format!("a request may have at most {UPLOADS} pictures")
        } else {
            return Ok(());
        };
        Err(Fault::TooLarge.because(problem))
    }

    /// Decodes the pictures of `request`, within `room` bytes of memory.
    pub fn read_into(&self, request: &mut Request, mut room: u64) -> Result<()> {
        let mut read: Vec<Picture> = Vec::new();
        request.read_pictures(|name| {
            // One upload may be both the picture to repaint and a reference.
            if let Some(picture) = read.iter().find(|picture| picture.name() == name) {
                return Ok(picture.clone());
            }
            let file = self.files.iter().find(|(own, _)| own == name);
            let (_, bytes) = file.expect("only an upload gives a request a picture");
            let picture = Picture::from_bytes_within(name, bytes, room)?;
            room = room.saturating_sub(picture.bytes());
            read.push(picture.clone());
            Ok(picture)
        })
    }
}
