//! A PNG, JPEG or WebP file to upright 8-bit pixels.
//!
//! Every file is read through a `Cursor<&[u8]>`, for which `image` has compiled its decoders already.

use std::io::{self, BufRead, Cursor, Read, Seek};

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::colour::Profile;
use super::decoded::Decoded;
use super::{cmyk, png_colour};
use crate::byte_size;

pub(super) const MAX_PIXELS: u64 = 100_000_000;
/// Four channels of 16 bits, and as much again for a decoder's own buffers.
const MAX_DECODER_BYTES: u64 = 16 * MAX_PIXELS;

/// The pixels are grey or RGB as the file's are, with or without alpha. A picture that would take
/// more than `max_bytes` is refused from its header.
pub(super) fn decode(file: &[u8], max_bytes: u64) -> Decoded<(DynamicImage, Option<Profile>)> {
    let format = format_of(file)?;
    if format == ImageFormat::Jpeg {
        require_jpeg_end(Cursor::new(file)).map_err(|error| damaged(error.into()))?;
    }
    let png_orientation = match format {
        ImageFormat::Png => png_orientation(file),
        _ => None,
    };

    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODER_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    check_size(decoder.dimensions())?;
    let orientation = png_orientation
        .or_else(|| decoder.orientation().ok())
        .unwrap_or(Orientation::NoTransforms);
    let mut icc = decoder.icc_profile().ok().flatten();
    let inks = icc
        .as_deref()
        .filter(|_| format == ImageFormat::Jpeg)
        .and_then(cmyk::profile);
    // Turning it, narrowing it to 8 bits or a decoder's own buffers take a second copy, and inks
    // two more.
    let copies = if inks.is_some() { 4 } else { 2 };
    let needed_bytes = file.len() as u64 + copies * decoder.total_bytes();
    if needed_bytes > max_bytes {
        let (width, height) = decoder.dimensions();
        return Err(format!(
            "reading its {width}x{height} pixels needs {} of memory and {} can be used; \
             scale it down, or allow more memory",
            byte_size(needed_bytes),
            byte_size(max_bytes)
        )
        .into());
    }

    let mut picture = eight_bits(DynamicImage::from_decoder(decoder).map_err(damaged)?);
    let has_colour = picture.color().has_color();
    if let Some(inks) = inks {
        let converted = cmyk::decode(file, &inks)
            .map_err(|error| format!("its CMYK cannot be converted ({error}); save it as sRGB"))?;
        picture = converted.map_or(picture, DynamicImage::from);
    } else if format == ImageFormat::Png && icc.is_none() && has_colour {
        // A grey picture's gamma is passed over: a depth map is marked as linear, and is no light.
        let limits = png::Limits {
            bytes: MAX_DECODER_BYTES as usize,
        };
        let header = png::Decoder::new_with_limits(Cursor::new(file), limits).read_info()?;
        icc = png_colour::as_icc(header.info())?;
    }
    picture.apply_orientation(orientation);
    let profile = icc.and_then(|icc| Profile::parse(icc, has_colour));
    Ok((picture, profile))
}

/// The width and the height in the file's header.
#[cfg(feature = "server")]
pub(super) fn stored_sides(file: &[u8]) -> Decoded<(u32, u32)> {
    let reader = ImageReader::with_format(Cursor::new(file), format_of(file)?);
    Ok(reader.into_dimensions().map_err(damaged)?)
}

fn damaged(error: ImageError) -> String {
    format!("it is damaged or cut short ({error}); save it again")
}

/// A PNG's `eXIf` may follow its pixels, where the decoder does not look.
fn png_orientation(file: &[u8]) -> Option<Orientation> {
    let exif = exif::Reader::new().read_from_container(&mut Cursor::new(file));
    Orientation::from_exif_chunk(exif.ok()?.buf())
}

fn eight_bits(picture: DynamicImage) -> DynamicImage {
    match picture.color() {
        ColorType::L16 => picture.into_luma8().into(),
        ColorType::La16 => picture.into_luma_alpha8().into(),
        ColorType::Rgb16 => picture.into_rgb8().into(),
        ColorType::Rgba16 => picture.into_rgba8().into(),
        _ => picture,
    }
}

/// The decoder would fill the rest of a cut JPEG with grey. A thumbnail in the header has an end
/// marker of its own.
fn require_jpeg_end(mut source: Cursor<&[u8]>) -> io::Result<()> {
    loop {
        source.skip_until(0xff)?;
        match source.fill_buf()?.first() {
            None => return Err(io::ErrorKind::UnexpectedEof.into()),
            Some(0xd9) => return Ok(()),
            // Padding, a byte of the compressed data, or a marker with no segment.
            Some(0xff | 0x00 | 0x01 | 0xd0..=0xd8) => {}
            Some(_) => {
                let mut header = [0; 3];
                source.read_exact(&mut header)?;
                let segment_len = u16::from_be_bytes([header[1], header[2]]);
                source.seek_relative(i64::from(segment_len.saturating_sub(2)))?;
            }
        }
    }
}

pub(super) fn format_of(start: &[u8]) -> Decoded<ImageFormat> {
    let found = match image::guess_format(start) {
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) => {
            return Ok(format);
        }
        Ok(other) => format!("{other:?}").to_uppercase(),
        Err(_) if start.get(4..8) == Some(b"ftyp") => "HEIC or a video".into(),
        Err(_) if start.is_empty() => "empty".into(),
        Err(_) => "in no known format".into(),
    };
    Err(format!("it is {found}; use PNG, JPEG or WebP").into())
}

pub(super) fn check_size((width, height): (u32, u32)) -> Decoded<()> {
    let limit = MAX_PIXELS;
    match u64::from(width) * u64::from(height) {
        0 => Err("it has no pixels".into()),
        pixels if pixels > limit => Err(format!(
            "it is {width}x{height}, over the limit of {} megapixels; scale it down",
            limit / 1_000_000
        )
        .into()),
        _ => Ok(()),
    }
}
