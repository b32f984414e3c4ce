use ggml_kernels::Cancel;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::codecs::webp::WebPEncoder;
use image::{ExtendedColorType, GrayImage, ImageEncoder, Rgb, RgbImage, RgbaImage};
use moxcms::ColorProfile;
use png::chunk::ChunkType;
use png::{BitDepth, ColorType};

use super::fit::Framing;
use super::paste::{Backdrop, Finished};
use super::size::Rect;
use super::{MaskMode, Picture, Size};

fn framing(width: usize, height: usize) -> Framing {
    Framing::whole(Size::new(width, height), 1)
}

fn fitted(picture: &Picture, width: usize, height: usize) -> RgbImage {
    framing(width, height)
        .picture(picture, true, &Cancel::new())
        .unwrap()
}

fn fitted_mask(mask: &Picture, picture: &Picture, width: usize, height: usize) -> Vec<u8> {
    let picture_size = picture.contents().unwrap().size();
    let fitted =
        framing(width, height).window_mask(mask, MaskMode::White, picture_size, &Cancel::new());
    fitted.unwrap().into_raw()
}

fn fitting(picture: &Picture, width: usize, height: usize) -> Option<String> {
    framing(width, height).describe(picture.name(), picture.contents().unwrap().size())
}

/// A PNG of 16 × 16.
fn drawn(profile: Option<&ColorProfile>, pixel: impl Fn(u32, u32) -> [u8; 4]) -> Picture {
    let pixels = RgbaImage::from_fn(16, 16, |x, y| pixel(x, y).into());
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    if let Some(profile) = profile {
        encoder.set_icc_profile(profile.encode().unwrap()).unwrap();
    }
    encoder
        .write_image(&pixels, 16, 16, ExtendedColorType::Rgba8)
        .unwrap();
    Picture::from_bytes("file", &file).unwrap()
}

/// `backdrop`, of 16 × 16, once a model has painted all of it with `pixel`.
fn pasted(backdrop: &Backdrop<'_>, pixel: &[u8]) -> Finished {
    let framing = &framing(16, 16);
    let cancel = &Cancel::new();
    let painted = Finished::cropped(pixel.repeat(256), pixel.len(), framing, cancel);
    backdrop.paste(painted.unwrap(), framing, cancel).unwrap()
}

fn assert_near(found: &[u8], expected: [u8; 3]) {
    let is_near = |(found, expected): (&u8, u8)| found.abs_diff(expected) <= 3;
    assert!(
        found.iter().zip(expected).all(is_near),
        "{found:?} is not {expected:?}"
    );
}

/// EXIF data that says to turn the picture a quarter clockwise.
const TURNED: &[u8] = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";

/// Two pixels in a row. A palette has a red and a transparent blue.
fn png(color: ColorType, depth: BitDepth, data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, 2, 1);
    encoder.set_color(color);
    encoder.set_depth(depth);
    if color == ColorType::Indexed {
        encoder.set_palette(vec![255, 0, 0, 0, 0, 255]);
        encoder.set_trns(vec![255, 0]);
    }
    encoder
        .write_header()
        .unwrap()
        .write_image_data(data)
        .unwrap();
    bytes
}

/// 32 × 16 in PNG, JPEG and WebP, dark on the left and light on the right, and marked as
/// [`TURNED`].
fn turned_files() -> [Vec<u8>; 3] {
    fn encode(mut encoder: impl ImageEncoder) {
        let pixels = RgbImage::from_fn(32, 16, |x, y| {
            Rgb([if x < 16 { 20 } else { 220 }, (x * y) as u8, 0])
        });
        encoder.set_exif_metadata(TURNED.into()).unwrap();
        encoder
            .write_image(&pixels, 32, 16, ExtendedColorType::Rgb8)
            .unwrap();
    }
    let mut files = [(); 3].map(|()| Vec::new());
    encode(PngEncoder::new(&mut files[0]));
    encode(JpegEncoder::new_with_quality(&mut files[1], 100));
    encode(WebPEncoder::new_lossless(&mut files[2]));
    files
}

fn refusal(bytes: &[u8]) -> String {
    Picture::from_bytes("file", bytes).unwrap_err().to_string()
}

#[test]
fn every_colour_type_lies_over_white_as_a_picture_and_over_black_as_a_mask() {
    use {BitDepth::*, ColorType::*};
    for (file, colours, mask) in [
        (
            png(Grayscale, One, &[0x40]),
            [0, 0, 0, 255, 255, 255],
            [0, 255],
        ),
        (
            png(Grayscale, Sixteen, &[0x80, 0x80, 0xff, 0xff]),
            [128, 128, 128, 255, 255, 255],
            [128, 255],
        ),
        (
            png(GrayscaleAlpha, Eight, &[0, 51, 255, 0]),
            [204, 204, 204, 255, 255, 255],
            [0, 0],
        ),
        (
            png(Indexed, Four, &[0x01]),
            [255, 0, 0, 255, 255, 255],
            [76, 0],
        ),
        (
            png(Rgb, Sixteen, &[1, 1, 2, 2, 3, 3, 0, 0, 255, 255, 0, 0]),
            [1, 2, 3, 0, 255, 0],
            [2, 150],
        ),
        (
            png(Rgba, Eight, &[9, 9, 9, 255, 255, 255, 255, 128]),
            [9, 9, 9, 255, 255, 255],
            [9, 128],
        ),
    ] {
        let picture = Picture::from_bytes("file", &file).unwrap();
        assert_eq!(fitted(&picture, 2, 1).into_raw(), colours);
        assert_eq!(fitted_mask(&picture, &picture, 2, 1), mask);
    }
}

#[test]
fn exif_turns_every_format_upright() {
    for file in turned_files() {
        let picture = Picture::from_bytes("file", &file).unwrap();
        assert_eq!(picture.size(), Some((16, 32)));
        let pixels = fitted(&picture, 16, 32);
        assert!(pixels[(8, 2)][0] < 40 && pixels[(8, 29)][0] > 200);
    }
}

#[test]
fn a_cut_file_is_refused() {
    for file in turned_files() {
        let message = refusal(&file[..file.len() - 40]);
        assert!(
            message.starts_with("file: ") && message.contains("cut short"),
            "{message}"
        );
        assert!(
            Picture::from_bytes("file", &[&file[..], b"a phone's motion clip"].concat()).is_ok()
        );
    }
}

#[test]
fn other_formats_and_too_many_pixels_are_refused_from_the_header() {
    assert!(refusal(b"GIF89a..........").contains("it is GIF"));
    assert!(refusal(b"\0\0\0\x18ftypheic\0\0\0\0").contains("HEIC"));
    assert!(refusal(b"").contains("empty"));
    let mut header = Vec::new();
    let mut writer = png::Encoder::new(&mut header, 10_001, 10_000)
        .write_header()
        .unwrap();
    writer.write_chunk(png::chunk::IDAT, &[0]).unwrap();
    drop(writer);
    assert!(refusal(&header).contains("10001x10000, over the limit of 100 megapixels"));
}

#[test]
fn a_near_size_is_cropped_and_any_other_is_scaled_without_distortion() {
    let pixels = RgbImage::from_fn(200, 70, |x, y| Rgb([x as u8, y as u8, 0]));
    let picture = Picture::from_rgb("file", 200, 70, pixels.into_raw()).unwrap();
    assert_eq!(fitting(&picture, 200, 70), None);
    assert_eq!(
        fitting(&picture, 192, 64).unwrap(),
        "file is 200x70, and is cropped to 192x64"
    );
    assert!(
        fitted(&picture, 192, 64)
            .enumerate_pixels()
            .all(|(x, y, pixel)| pixel.0 == [x as u8 + 4, y as u8 + 3, 0])
    );
    assert_eq!(
        fitting(&picture, 35, 35).unwrap(),
        "file is 200x70, and is cropped to 70x70 and scaled to 35x35"
    );
    let [x, y, _] = fitted(&picture, 35, 35)[(10, 20)].0;
    assert!(x.abs_diff(65 + 20) <= 1 && y.abs_diff(40) <= 1, "{x}, {y}");

    let small_mask = Picture::from_rgb("mask", 2, 1, vec![0, 0, 0, 255, 255, 255]).unwrap();
    let line = &fitted_mask(&small_mask, &picture, 192, 64)[..192];
    assert!(
        line[0] == 0 && line[95] < 128 && line[96] >= 128 && line[191] == 255,
        "{line:?}"
    );
}

#[test]
fn a_png_is_turned_by_exif_that_follows_its_pixels() {
    let mut file = Vec::new();
    let mut writer = png::Encoder::new(&mut file, 2, 1).write_header().unwrap();
    writer.write_image_data(&[10, 200]).unwrap();
    writer.write_chunk(png::chunk::eXIf, TURNED).unwrap();
    writer.finish().unwrap();
    let picture = Picture::from_bytes("file", &file).unwrap();
    assert_eq!(picture.size(), Some((1, 2)));
    assert_eq!(
        fitted(&picture, 1, 2).into_raw(),
        [10, 10, 10, 200, 200, 200]
    );
}

#[test]
fn the_model_sees_srgb_and_what_it_paints_is_put_in_the_picture_s_own_space() {
    const RED: [u8; 3] = [220, 30, 30];
    // That red, as each space writes it.
    for (profile, [r, g, b]) in [
        (ColorProfile::new_adobe_rgb(), [189, 35, 35]),
        (ColorProfile::new_display_p3(), [202, 54, 44]),
    ] {
        let picture = drawn(Some(&profile), |x, _| {
            [r, g, b, if x == 0 { 40 } else { 255 }]
        });
        assert_near(&fitted(&picture, 16, 16)[(8, 8)].0, RED);

        let backdrop = Backdrop {
            picture: &picture,
            has_alpha: true,
            mask: &GrayImage::from_fn(16, 16, |_, y| [if y == 15 { 255 } else { 0 }].into()),
        };
        let output = pasted(&backdrop, &RED);
        assert_eq!(output.pixels[..3 * 240], [r, g, b].repeat(240));
        assert_near(&output.pixels[3 * 240..], [r, g, b]);
        let alpha = output.alpha.unwrap();
        assert_eq!([alpha[0], alpha[1], alpha[240]], [40, 255, 255]);
        assert!(output.icc_profile.is_some());
    }

    let in_srgb = drawn(Some(&ColorProfile::new_srgb()), |_, _| [1, 2, 3, 255]);
    assert!(in_srgb.contents().unwrap().profile.is_none());
}

/// What the model sees of a PNG of one `pixel`, grey or RGB, that has `chunks` before it.
fn seen(
    icc: Option<ColorProfile>,
    chunks: &[(ChunkType, Vec<u8>)],
    pixel: &[u8],
) -> crate::Result<[u8; 3]> {
    let mut info = png::Info::with_size(1, 1);
    info.icc_profile = icc.map(|profile| profile.encode().unwrap().into());
    if pixel.len() == 3 {
        info.color_type = ColorType::Rgb;
    }
    let mut file = Vec::new();
    let encoder = png::Encoder::with_info(&mut file, info).unwrap();
    let mut writer = encoder.write_header().unwrap();
    for (name, data) in chunks {
        writer.write_chunk(*name, data).unwrap();
    }
    writer.write_image_data(pixel).unwrap();
    writer.finish().unwrap();
    Ok(fitted(&Picture::from_bytes("file", &file)?, 1, 1)[(0, 0)].0)
}

#[test]
fn a_grey_profile_counts_only_for_grey_pixels() {
    let linear = || Some(ColorProfile::new_gray_with_gamma(1.0));
    assert_near(&seen(linear(), &[], &[55]).unwrap(), [128; 3]);
    assert_eq!(seen(linear(), &[], &[55, 9, 200]).unwrap(), [55, 9, 200]);
}

#[test]
fn a_png_s_own_chunks_tell_its_colour_space() {
    use png::chunk::{cHRM, cICP, gAMA, sRGB};
    const RED: [u8; 3] = [220, 30, 30];
    let numbers = |values: &[u32]| {
        values
            .iter()
            .flat_map(|value| value.to_be_bytes())
            .collect()
    };
    let gamma = |inverse| (gAMA, numbers(&[inverse]));
    let with_green = |x, y| {
        (
            cHRM,
            numbers(&[31270, 32900, 64000, 33000, x, y, 15000, 6000]),
        )
    };
    let codes = |primaries, transfer| (cICP, vec![primaries, transfer, 0, 1]);

    // Display P3, Adobe RGB, and linear light.
    for (chunks, pixel) in [
        (vec![codes(12, 13)], [202, 54, 44]),
        (vec![gamma(45471), with_green(21000, 71000)], [189, 30, 30]),
        (vec![gamma(100_000)], [182, 3, 3]),
    ] {
        assert_near(&seen(None, &chunks, &pixel).unwrap(), RED);
    }
    // sRGB as ImageMagick, ffmpeg and careless programs mark it.
    for chunks in [
        vec![gamma(45455), with_green(30000, 60000)],
        vec![codes(1, 1), gamma(50994)],
        vec![codes(2, 2)],
        vec![(sRGB, vec![0]), gamma(100_000)],
        vec![gamma(0), (cHRM, vec![0; 32])],
    ] {
        assert_eq!(seen(None, &chunks, &RED).unwrap(), RED, "{chunks:?}");
    }
    assert_eq!(seen(None, &[gamma(100_000)], &[55]).unwrap(), [55; 3]);
    let hdr = seen(None, &[codes(9, 16)], &RED).unwrap_err();
    assert!(hdr.to_string().contains("HDR"), "{hdr}");
}

#[test]
fn a_cmyk_jpeg_has_the_colours_of_its_profile() {
    // Pillow saved it: a square of cyan, of magenta with yellow, of black and of no ink, with a
    // made-up profile. The colours are those that Little CMS gives.
    let picture = Picture::from_bytes("file", include_bytes!("inks.jpg")).unwrap();
    let pixels = fitted(&picture, 32, 8);
    let colours = [[68, 170, 235], [220, 64, 42], [57, 54, 54], [255, 255, 255]];
    for (x, colour) in [4, 12, 20, 28].into_iter().zip(colours) {
        assert_near(&pixels[(x, 4)].0, colour);
    }
}

#[test]
fn a_mask_is_read_by_what_it_shows_or_not_at_all() {
    use MaskMode::{Transparent, White};
    const CLEAR: [u8; 4] = [0; 4];
    let photograph = |x: u32, y: u32| [16 * x as u8, 16 * y as u8, 90, 255];
    let flat = |_, _| [20, 40, 200, 255];
    let image = drawn(None, flat);
    let mode = |inside: &dyn Fn(u32, u32) -> [u8; 4], outside: &dyn Fn(u32, u32) -> [u8; 4]| {
        let is_inside = |x, y| (4..9).contains(&x) && (4..9).contains(&y);
        let mask = drawn(None, |x, y| {
            if is_inside(x, y) {
                inside(x, y)
            } else {
                outside(x, y)
            }
        });
        let mask = mask.contents().unwrap();
        mask.survey()
            .mode(&mask.pixels, &image.contents().unwrap().pixels)
    };
    let clear = |_, _| CLEAR;
    let white = |_, _| [255; 4];
    let black = |_, _| [0, 0, 0, 255];
    assert_eq!(mode(&white, &black), Some(White));
    assert_eq!(mode(&white, &clear), Some(White));
    assert_eq!(mode(&|_, _| [255, 255, 255, 200], &clear), Some(White));
    assert_eq!(mode(&clear, &photograph), Some(Transparent));
    assert_eq!(
        mode(&clear, &flat),
        Some(Transparent),
        "it is the image, erased"
    );
    assert_eq!(mode(&clear, &black), None);
    assert_eq!(mode(&clear, &white), None);
    assert_eq!(mode(&black, &clear), None);
    assert_eq!(mode(&flat, &clear), None);
}

#[test]
fn a_window_has_the_masked_part_and_stays_inside_the_picture() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..1000 {
        let own = Size::new(rng.usize(1..5000), rng.usize(1..5000));
        let left = rng.usize(..own.width);
        let top = rng.usize(..own.height);
        let size = Size::new(
            rng.usize(1..=own.width - left),
            rng.usize(1..=own.height - top),
        );
        let window = Framing::around(
            Rect { left, top, size },
            own,
            Size::new(1024, 512),
            |size| size,
        )
        .window;
        let across = left + size.width..=own.width;
        let down = top + size.height..=own.height;
        assert!(window.left <= left && across.contains(&(window.left + window.size.width)));
        assert!(window.top <= top && down.contains(&(window.top + window.size.height)));
        assert!(
            window.size.width >= own.width.min(1024) && window.size.height >= own.height.min(512)
        );
    }
}

#[test]
fn transparency_that_a_model_paints_replaces_the_picture_s_own() {
    let picture = drawn(None, |_, _| [200, 0, 0, 255]);
    let share = |y| [0, 128, 255][y as usize % 3];
    let backdrop = Backdrop {
        picture: &picture,
        has_alpha: false,
        mask: &GrayImage::from_fn(16, 16, |_, y| [share(y)].into()),
    };
    let hidden_green = [0, 255, 0, 0];
    let output = pasted(&backdrop, &hidden_green);
    let alpha = output.alpha.unwrap();
    assert_eq!([alpha[0], alpha[16], alpha[32]], [255, 127, 0]);
    assert_eq!(output.pixels[..3 * 32], [200, 0, 0].repeat(32));
}

#[test]
fn a_model_that_takes_alpha_is_given_the_picture_s_own() {
    let picture = drawn(None, |x, _| [200, 0, 0, if x < 8 { 0 } else { 255 }]);
    let whole = framing(16, 16)
        .picture_with_alpha(&picture, &Cancel::new())
        .unwrap();
    assert_eq!(
        [whole[(0, 0)].0, whole[(15, 0)].0],
        [[200, 0, 0, 0], [200, 0, 0, 255]]
    );
    let larger = framing(64, 64)
        .picture_with_alpha(&picture, &Cancel::new())
        .unwrap();
    assert_eq!([larger[(0, 0)][3], larger[(63, 0)][3]], [0, 255]);
}
