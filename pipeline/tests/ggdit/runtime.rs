//! Several models on one device, and cancelling from another thread.

use std::fs;
use std::ops::ControlFlow;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use ggdit::{
    Cancel, Device, Error, Event, ModelFiles, Options, Picture, Pipeline, Precision, Request,
    Runtime, Stage,
};

use crate::support::{Folder, generate, open, request};

fn runtime(max_memory: Option<u64>) -> Runtime {
    let mut options = Options::default();
    options.device = Device::Cpu;
    options.max_memory = max_memory;
    Runtime::open(&options).unwrap()
}

fn open_on(runtime: &Runtime, files: &ModelFiles) -> Pipeline {
    Pipeline::open_on(runtime, files, Precision::Exact).unwrap()
}

fn demo_files(folder: &Folder, transformer: &str, encoder: &str) -> ModelFiles {
    let mut files = ModelFiles::new(folder.join(transformer));
    files.text_encoders.push(folder.join(encoder));
    files.vae = Some(folder.join("vae.safetensors"));
    files
}

fn encodes(pipeline: &mut Pipeline, request: &Request) -> bool {
    let mut encodes = false;
    let image = pipeline.generate(request, |event| {
        encodes |= matches!(event, Event::Stage(Stage::Encode));
        ControlFlow::Continue(())
    });
    image.unwrap();
    encodes
}

#[test]
fn two_models_share_what_comes_from_the_same_file_and_nothing_else() {
    let folder = Folder::with_demo_files();
    fs::copy(
        folder.join("model-turbo.gguf"),
        folder.join("tuned-turbo.gguf"),
    )
    .unwrap();
    fs::copy(folder.join("encoder.gguf"), folder.join("tuned.gguf")).unwrap();
    let runtime = runtime(None);
    let mut first = open_on(
        &runtime,
        &demo_files(&folder, "model-turbo.gguf", "encoder.gguf"),
    );
    let mut second = open_on(
        &runtime,
        &demo_files(&folder, "tuned-turbo.gguf", "encoder.gguf"),
    );
    let request = request("a star", 32, 1);

    let alone = generate(&mut first, &request).memory.peak_bytes;
    assert!(!encodes(&mut second, &request));

    // Only the other transformer is there beside what one model needs.
    let plan = second.plan(&request).unwrap();
    let denoise = plan.stages.iter().find(|plan| plan.stage == Stage::Denoise);
    let together = generate(&mut second, &request).memory.peak_bytes;
    assert_eq!(together, alone + denoise.unwrap().weight_bytes);

    drop(first);
    assert_eq!(generate(&mut second, &request).memory.peak_bytes, alone);

    let mut third = open_on(
        &runtime,
        &demo_files(&folder, "model-turbo.gguf", "tuned.gguf"),
    );
    assert!(encodes(&mut third, &request));
}

#[test]
fn switching_between_families_frees_what_it_must_and_changes_no_pixel() {
    let folder = Folder::new();
    let request = request("a lighthouse", 32, 1);
    let models = ["z-image", "flux-1"].map(|family| {
        let files = xtask::fixtures::write(family, &folder.join(family))
            .unwrap()
            .into();
        let alone = generate(&mut open(&files, None), &request);
        (files, alone)
    });
    let peaks = models.iter().map(|(_, alone)| alone.memory.planned_bytes);
    let budget = peaks.max().unwrap();

    let runtime = runtime(Some(budget));
    let mut pipelines = models.each_ref().map(|(files, _)| open_on(&runtime, files));
    for turn in [0, 1, 0, 1] {
        let (_, alone) = &models[turn];
        let image = generate(&mut pipelines[turn], &request);
        assert!(image.memory.peak_bytes <= budget, "{:?}", image.memory);
        assert_eq!(image.pixels, alone.pixels);
    }
}

#[test]
fn another_thread_cancels_each_stage_within_a_second() {
    let small = request("a heart", 32, 1);
    let expected = generate(&mut open(&ModelFiles::demo(), None), &small).pixels;

    let mut pipeline = open(&ModelFiles::demo(), None);
    let long_prompt = request(&"red ".repeat(2000), 32, 1);
    let large = request("a star", 1024, 1);
    let stages = [
        (Stage::Encode, &long_prompt),
        (Stage::Denoise, &large),
        (Stage::Decode, &large),
    ];
    for (stage, request) in stages {
        let cancel = &Cancel::new();
        let (begun, has_begun) = mpsc::channel();
        let (outcome, delay) = thread::scope(|scope| {
            let canceller = scope.spawn(move || {
                has_begun.recv().unwrap();
                thread::sleep(Duration::from_millis(20));
                cancel.cancel();
                Instant::now()
            });
            let outcome = pipeline.generate_until(request, cancel, move |event| {
                if matches!(event, Event::Stage(now) if now == stage) {
                    begun.send(()).unwrap();
                }
                ControlFlow::Continue(())
            });
            (outcome, canceller.join().unwrap().elapsed())
        });
        assert!(
            matches!(outcome, Err(Error::Cancelled)),
            "{stage}: {outcome:?}"
        );
        assert!(delay < Duration::from_secs(1), "{stage}: {delay:?}");
    }
    assert_eq!(generate(&mut pipeline, &small).pixels, expected);
}

#[test]
fn a_load_is_cancelled_and_leaves_no_half_of_a_model() {
    let request = request("a heart", 32, 1);
    let expected = generate(&mut open(&ModelFiles::demo(), None), &request);

    let mut pipeline = open(&ModelFiles::demo(), None);
    let cancel = Cancel::new();
    let mut events = 0;
    // The first event comes just before the first load.
    let outcome = pipeline.generate_until(&request, &cancel, |_| {
        events += 1;
        cancel.cancel();
        ControlFlow::Continue(())
    });
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(events, 1);

    let image = generate(&mut pipeline, &request);
    assert_eq!(image.pixels, expected.pixels);
    assert_eq!(image.memory.peak_bytes, expected.memory.peak_bytes);
}

#[test]
fn a_flag_that_is_set_before_the_reading_of_pictures_stops_it() {
    let folder = Folder::new();
    let pipeline = &mut open(&ModelFiles::demo(), None);
    let path = folder.join("star.png");
    generate(pipeline, &request("a star", 32, 1))
        .save(&path)
        .unwrap();

    let mut request = request("a heart", 32, 1);
    request.image = Some(Picture::unread("star"));
    let cancel = Cancel::new();
    let outcome = pipeline.read_pictures_until(&mut request, &cancel, |_| {
        cancel.cancel();
        Ok(path.clone())
    });
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(request.image.unwrap().size(), None);
}

#[test]
fn a_pipeline_that_waits_for_its_turn_can_be_cancelled() {
    let runtime = runtime(None);
    let mut running = open_on(&runtime, &ModelFiles::demo());
    let mut waiting = open_on(&runtime, &ModelFiles::demo());
    let request = request("a star", 32, 1);
    let outcome = running.generate(&request, |_| {
        let cancel = Cancel::new();
        let waited = thread::scope(|scope| {
            let waiter = scope
                .spawn(|| waiting.generate_until(&request, &cancel, |_| ControlFlow::Continue(())));
            thread::sleep(Duration::from_millis(50));
            cancel.cancel();
            waiter.join().unwrap()
        });
        assert!(matches!(waited, Err(Error::Cancelled)));
        ControlFlow::Break(())
    });
    assert!(matches!(outcome, Err(Error::Cancelled)));
}
