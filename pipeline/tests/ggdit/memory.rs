use std::ops::ControlFlow;
use std::path::Path;

use ggdit::{
    Checkpoint, Device, Error, Event, Image, ModelFiles, Options, Picture, Pipeline, Plan, Request,
    Stage, StagePlan,
};

use crate::key_lists::KeyList;
use crate::support::{DEMO, generate, open, psnr, request};

#[track_caller]
fn assert_kept_to_plan(image: &Image, budget: u64) {
    let planned = image.memory.planned_bytes;
    let peak = image.memory.peak_bytes;
    assert!(
        peak <= planned && planned <= budget,
        "{peak} used, {planned} planned, {budget} allowed"
    );
    assert!(
        planned as f64 <= 1.05 * peak as f64,
        "{peak} used, {planned} planned"
    );
}

fn stage(plan: &Plan, stage: Stage) -> &StagePlan {
    plan.stages.iter().find(|plan| plan.stage == stage).unwrap()
}

fn fixture(family: &str, folder: &Path) -> ModelFiles {
    xtask::fixtures::write(family, folder).unwrap().into()
}

/// `None`, after saying so, if there is no GPU.
fn open_cuda(files: &ModelFiles, max_memory: Option<u64>) -> Option<Pipeline> {
    xtask::fixtures::gpu()?;
    Some(open_on(Device::Cuda(0), files, max_memory))
}

/// `None`, after saying so, if there is no adapter.
fn open_wgpu(files: &ModelFiles, max_memory: Option<u64>) -> Option<Pipeline> {
    xtask::fixtures::adapter()?;
    Some(open_on(Device::Wgpu(0), files, max_memory))
}

fn open_on(device: Device, files: &ModelFiles, max_memory: Option<u64>) -> Pipeline {
    let mut options = Options::default();
    options.device = device;
    options.max_memory = max_memory;
    Pipeline::open(files, &options).unwrap()
}

/// Everything resident, then `repeats` images in the memory that the largest stage needs alone.
fn check_every_family(
    open: impl Fn(&ModelFiles, Option<u64>) -> Option<Pipeline>,
    side: usize,
    repeats: usize,
) {
    for family in xtask::families() {
        let folder = tempfile::tempdir().unwrap();
        let files = fixture(family, folder.path());
        let mut request = request("a lighthouse", side, 2);
        request.frames = family.starts_with("wan").then_some(5);

        let Some(mut unlimited) = open(&files, None) else {
            return;
        };
        // With memory to spare a GPU keeps decoded weights, and then needs less scratch than planned.
        let everything = unlimited.plan(&request).unwrap().planned_bytes;
        let mut roomy = open(&files, Some(everything)).unwrap();
        // A first image loads its later models while it encodes, so its peak depends on which is
        // quicker.
        let mut first = request.clone();
        first.prompt = "a harbour".into();
        let first = generate(&mut roomy, &first).memory;
        assert!(
            first.peak_bytes <= first.planned_bytes,
            "{family}: {first:?}"
        );
        let resident = generate(&mut roomy, &request);
        assert_kept_to_plan(&resident, u64::MAX);

        let budget = roomy
            .plan(&request)
            .unwrap()
            .stages
            .iter()
            .map(|stage| stage.peak_bytes)
            .max()
            .unwrap();
        assert!(budget < resident.memory.planned_bytes, "{family}");
        let mut tight = open(&files, Some(budget)).unwrap();
        for _ in 0..repeats {
            let staged = generate(&mut tight, &request);
            assert_kept_to_plan(&staged, budget);
            assert_eq!(staged.pixels, resident.pixels, "{family}");
        }
    }
}

#[test]
fn every_family_keeps_to_its_plans_and_they_give_the_same_pixels() {
    check_every_family(|files, max_memory| Some(open(files, max_memory)), 64, 2);
}

#[test]
fn every_family_keeps_to_its_plans_on_cuda() {
    check_every_family(open_cuda, 32, 1);
}

#[test]
fn every_family_keeps_to_its_plans_on_wgpu() {
    check_every_family(open_wgpu, 32, 1);
}

#[test]
fn a_tiled_decode_fits_less_memory_and_shows_the_same_picture() {
    let request = request("a large yellow star on a blue background", 256, 4);
    let whole = generate(&mut open(&ModelFiles::demo(), None), &request);
    let budget = whole.memory.peak_bytes / 2;
    let mut pipeline = open(&ModelFiles::demo(), Some(budget));
    assert!(
        stage(&pipeline.plan(&request).unwrap(), Stage::Decode)
            .tile
            .is_some()
    );
    let tiled = generate(&mut pipeline, &request);
    assert_kept_to_plan(&tiled, budget);
    let decibels = psnr(&tiled.pixels, &whole.pixels);
    assert!(decibels > 40.0, "{decibels:.1} dB");
}

#[test]
fn a_video_is_tiled_too_and_reports_each_frame_of_each_tile() {
    let folder = tempfile::tempdir().unwrap();
    let files = fixture("wan-5b", folder.path());
    let mut request = request("a lighthouse", 32, 1);
    request.width = Some(512);
    request.frames = Some(5);
    request.cfg = Some(1.0);
    let mut roomy = open(&files, None);
    let budget = stage(&roomy.plan(&request).unwrap(), Stage::Decode).peak_bytes - 1;
    let mut parts = 0;
    let count = |event: Event<'_>| {
        parts += usize::from(matches!(event, Event::Tile { .. }));
        ControlFlow::Continue(())
    };
    let tiled = open(&files, Some(budget))
        .generate(&request, count)
        .unwrap();
    assert_kept_to_plan(&tiled, budget);
    let decibels = psnr(&tiled.pixels, &generate(&mut roomy, &request).pixels);
    assert!(
        parts == 2 * 5 && decibels > 25.0,
        "{parts} parts, {decibels:.1} dB"
    );
}

#[test]
fn a_refusal_comes_before_any_work_and_names_a_size_that_fits() {
    let mut pipeline = open(&ModelFiles::demo(), Some(30_000_000));
    let outcome = pipeline.generate(&request("a star", 4096, 1), |event| -> ControlFlow<()> {
        panic!("{event:?}")
    });
    let Err(Error::DoesNotFit {
        needed_bytes,
        fitting_size: Some((width, height)),
        ..
    }) = outcome
    else {
        panic!("{outcome:?}")
    };
    assert!(needed_bytes > 30_000_000 && width == height);
    assert!(pipeline.plan(&request("a star", width, 1)).is_ok());
    assert!(pipeline.plan(&request("a star", width + 16, 1)).is_err());
}

#[test]
fn an_outpaint_s_refusal_names_margins_that_fit_and_a_smaller_picture_if_it_must() {
    let mut pipeline = open(&ModelFiles::demo(), Some(12_000_000));
    let outpainting = |(width, height): (usize, usize), margins: &str| {
        let mut request = Request::new("a star");
        request.image = Picture::from_rgb("grey", width, height, vec![99; 3 * width * height]).ok();
        request.outpaint = margins.parse().ok();
        request
    };
    for (size, margins, must_shrink) in [((32, 32), "48", false), ((112, 128), "right=16", true)] {
        let refusal = pipeline.plan(&outpainting(size, margins));
        let Err(Error::OutpaintDoesNotFit {
            fitting_outpaint: Some(margins),
            fitting_picture,
            ..
        }) = refusal
        else {
            panic!("{refusal:?}")
        };
        assert_eq!(fitting_picture.is_some(), must_shrink);
        let advised = outpainting(fitting_picture.unwrap_or(size), &margins);
        pipeline.plan(&advised).unwrap();
    }
}

#[test]
fn the_need_of_a_far_too_large_image_is_extrapolated_closely() {
    let request = request("a star", 4096, 1);
    let refusal = open(&ModelFiles::demo(), Some(30_000_000)).plan(&request);
    let Err(Error::DoesNotFit { needed_bytes, .. }) = refusal else {
        panic!("{refusal:?}")
    };
    let plan = open(&ModelFiles::demo(), Some(2 * needed_bytes))
        .plan(&request)
        .unwrap();
    let ratio = needed_bytes as f64 / stage(&plan, Stage::Denoise).peak_bytes as f64;
    assert!((0.7..1.4).contains(&ratio), "{ratio}");
}

#[test]
fn memory_is_flat_over_many_images() {
    let mut pipeline = open(&ModelFiles::demo(), None);
    let mut peak = |index: usize| {
        generate(&mut pipeline, &request(&format!("{index:03}"), 16, 1))
            .memory
            .peak_bytes
    };
    let peaks: Vec<_> = (0..200).map(&mut peak).collect();
    assert!(peaks[1..].iter().all(|&peak| peak == peaks[1]), "{peaks:?}");
}

#[test]
fn cuda_keeps_to_its_plans_and_streaming_changes_no_pixel() {
    check_streaming(open_cuda, &ModelFiles::demo());
}

#[test]
fn wgpu_keeps_to_its_plans_and_streaming_changes_no_pixel() {
    // The demo's VAE in F32 would need more than its transformer.
    let folder = tempfile::tempdir().unwrap();
    check_streaming(open_wgpu, &fixture("ernie-image", folder.path()));
}

fn check_streaming(
    open_gpu: impl Fn(&ModelFiles, Option<u64>) -> Option<Pipeline>,
    files: &ModelFiles,
) {
    let Some(mut roomy) = open_gpu(files, None) else {
        return;
    };
    let request = request("a star", 32, 2);
    let resident = generate(&mut roomy, &request);
    assert_kept_to_plan(&resident, u64::MAX);
    let decibels = psnr(
        &resident.pixels,
        &generate(&mut open(files, None), &request).pixels,
    );
    assert!(decibels > 35.0, "{decibels:.1} dB from the CPU");

    let budget = stage(&roomy.plan(&request).unwrap(), Stage::Denoise).peak_bytes - 1;
    let mut tight = open_gpu(files, Some(budget)).unwrap();
    assert!(stage(&tight.plan(&request).unwrap(), Stage::Denoise).streamed_share > 0.0);
    let streamed = generate(&mut tight, &request);
    assert_kept_to_plan(&streamed, budget);
    assert_eq!(streamed.pixels, resident.pixels);
}

#[test]
fn timing_a_cuda_device_for_a_long_job_leaves_its_memory_as_it_was() {
    let Some(mut pipeline) = open_cuda(&ModelFiles::demo(), None) else {
        return;
    };
    let usual = pipeline.expected_rate(1.0).unwrap();
    let measured = pipeline.expected_rate(1e18).unwrap();
    assert!(measured.is_normal() && measured != usual, "{measured}");
    let memory = generate(&mut pipeline, &request("a star", 16, 1)).memory;
    assert!(memory.peak_bytes <= memory.planned_bytes, "{memory:?}");
}

#[test]
fn a_gpu_streams_no_more_blocks_than_it_must() {
    let files = ModelFiles::new(format!("{DEMO}/transformer-Q4_K_M.gguf"));
    let plan = |max_memory| {
        let mut options = Options::default();
        options.device = Device::Cuda(0);
        options.max_memory = max_memory;
        let report = ggdit::probe(
            &files.open_model().unwrap(),
            &files,
            &Request::default(),
            &options,
        )
        .unwrap();
        report.memory.unwrap().plan
    };
    let resident = plan(None);
    assert_eq!(
        stage(&plan(Some(resident.planned_bytes)), Stage::Denoise).streamed_share,
        0.0
    );
    let streamed = plan(Some(resident.planned_bytes - 1));
    assert!(streamed.planned_bytes < resident.planned_bytes);
    assert!((f64::EPSILON..1.0).contains(&stage(&streamed, Stage::Denoise).streamed_share));
}

#[test]
fn the_published_ernie_transformer_fits_the_cards_that_it_is_said_to() {
    let list =
        include_str!("../../../model-probe/tests/headers/ernie-image-Q4_K_M.reconstructed.txt");
    let file = Checkpoint::from_shapes(
        "turbo.gguf",
        KeyList::parse(list.split_once('\n').unwrap().1).0,
    );
    let plan = |side, max_memory| {
        let mut options = Options::default();
        options.device = Device::Cuda(0);
        options.max_memory = Some(max_memory);
        let report = ggdit::probe(
            &file,
            &ModelFiles::default(),
            &request("", side, 8),
            &options,
        )
        .unwrap();
        stage(&report.memory.unwrap().plan, Stage::Denoise).clone()
    };
    let resident = plan(1024, 6_000_000_000);
    let streamed = plan(1024, 2_500_000_000);
    assert!(
        resident.streamed_share == 0.0
            && resident.peak_bytes <= resident.weight_bytes + 800_000_000,
        "{resident:?}"
    );
    assert!(
        streamed.streamed_share > 0.0 && streamed.peak_bytes <= 2_500_000_000,
        "{streamed:?}"
    );
    assert_eq!(plan(2048, 8_000_000_000).streamed_share, 0.0);
}
