//! Starters in the store: installing, sharing and removing them.

use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::mock_hub::{COMMIT, ENCODER, Fault, MODEL, MockHub, VAE, demo_file, manifest, sha256};
use crate::support::{Folder, Outcome, QUICK};

pub fn stored(folder: &Folder, repository: &str, name: &str) -> PathBuf {
    folder.join(&format!(
        ".store/components/toy/{repository}/{COMMIT}/{name}"
    ))
}

#[track_caller]
pub fn assert_installed(folder: &Folder) {
    for (repository, name) in [("model", MODEL), ("parts", ENCODER), ("parts", VAE)] {
        assert!(
            fs::read(stored(folder, repository, name)).unwrap() == demo_file(name),
            "{name}"
        );
    }
}

/// Starts `arguments` against a hub that stalls, and returns once 1,000 bytes are on disk.
fn stalled(hub: &MockHub, folder: &Folder, arguments: &str) -> Child {
    hub.state().faults.push_back(Fault::Stall(1000));
    let child = hub
        .command(folder, arguments)
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "600")
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let partial = stored(folder, "model", &format!("{MODEL}.part"));
    let start = Instant::now();
    while partial.metadata().map_or(0, |found| found.len()) < 1000 {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "the download never began"
        );
        thread::sleep(Duration::from_millis(20));
    }
    child
}

fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn a_starter_goes_from_an_empty_store_to_a_picture_survives_a_kill_and_then_works_offline() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let generate = format!("generate star -m tiny --yes --seed 1 {QUICK} -o first.png");
    kill(stalled(&hub, &folder, &generate));
    assert!(!stored(&folder, "model", MODEL).exists());
    assert!(
        folder
            .succeed("list")
            .stdout
            .contains("incomplete: no transformer")
    );

    let outcome = hub.succeed(&folder, &generate);
    assert!(
        outcome
            .stderr
            .contains("tiny needs 7.4 MB of downloads. Licence: Toy Licence"),
        "{}",
        outcome.stderr
    );
    assert_eq!(hub.ranges(MODEL), ["all", "bytes=1000-"]);
    assert_installed(&folder);

    // Offline, with no manifest, and as the one installed model.
    folder.succeed(&format!(
        "generate star -m tiny --seed 1 {QUICK} -o second.png"
    ));
    folder.succeed(&format!("generate star --seed 1 {QUICK} -o third.png"));
    folder.succeed(&format!(
        "generate star -m demo --seed 1 {QUICK} -o demo.png"
    ));
    for name in ["first.png", "second.png", "third.png"] {
        assert!(folder.pixels(name) == folder.pixels("demo.png"), "{name}");
    }
}

#[test]
fn nothing_is_downloaded_without_consent_offline_or_in_place_of_a_given_file() {
    let hub = MockHub::new([]);
    let folder = Folder::with_demo_files();
    hub.refuse(&folder, "generate star -m tiny", "add --yes");
    hub.refuse(
        &folder,
        "generate star",
        "no model is installed; a model is a file, `demo` or a starter: tiny, ",
    );
    hub.refuse(
        &folder,
        "generate star -m tinny",
        "tinny: no such file or starter",
    );
    let offline = Outcome::of(
        hub.command(&folder, "install tiny")
            .env("HF_HUB_OFFLINE", "1"),
    );
    assert!(
        offline.stderr.contains("HF_HUB_OFFLINE is set"),
        "{}",
        offline.stderr
    );
    assert!(hub.state().seen.iter().all(|seen| seen.method == "HEAD"));

    hub.succeed(
        &folder,
        &format!("generate star -m tiny --yes --text-encoder encoder.gguf {QUICK}"),
    );
    assert!(hub.ranges(ENCODER).is_empty());
}

#[test]
fn one_encoder_or_tokenizer_of_two_replaces_only_its_own_kind() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let t5 = hub.publish_flux(&folder).text_encoders.remove(1);
    let given = format!("--text-encoder {0} --tokenizer {0}", t5.display());
    hub.succeed(
        &folder,
        &format!("generate fog -m tiny-flux --yes {given} {QUICK}"),
    );
    assert_eq!(
        ["t5", "clip", "vocab.json"].map(|name| hub.ranges(name).len()),
        [0, 1, 1]
    );
}

#[test]
fn a_tokenizer_among_an_encoder_s_tensors_is_not_offered_alone() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let mut manifest = manifest();
    manifest["files"]["encoder"]["file"] = "encoder.safetensors".into();
    folder.write("starters.json", manifest.to_string());
    hub.refuse(
        &folder,
        "install tiny --tokenizers",
        "`ggdit install tiny --components`",
    );
    assert!(hub.state().seen.is_empty() && folder.succeed("list").stdout.is_empty());
}

#[test]
fn a_second_install_waits_for_the_first_and_a_removal_does_not_cut_in() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let first = stalled(&hub, &folder, "install tiny");
    hub.refuse(&folder, "remove tiny", "another ggdit is using the store");
    let spawn = || {
        hub.command(&folder, "install tiny")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let others = [spawn(), spawn()];
    thread::sleep(Duration::from_millis(500));
    kill(first);
    assert!(
        others
            .into_iter()
            .all(|mut other| other.wait().unwrap().success())
    );
    assert_eq!(
        (hub.ranges(MODEL), hub.ranges(VAE)),
        (vec!["all".into(), "bytes=1000-".into()], vec!["all".into()])
    );
    assert_installed(&folder);
}

#[test]
fn the_cache_is_reused_if_sound_and_never_deleted_from() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let blob = format!(
        ".hub/hub/models--toy--model/blobs/{}",
        sha256(&demo_file(MODEL))
    );
    folder.write(&blob, demo_file(MODEL));
    folder.write(
        &format!(".hub/hub/models--toy--parts/snapshots/{COMMIT}/{ENCODER}"),
        vec![0; demo_file(ENCODER).len()],
    );
    hub.succeed(&folder, "install tiny");
    assert_eq!((hub.ranges(MODEL).len(), hub.ranges(ENCODER).len()), (0, 1));
    assert_installed(&folder);
    hub.succeed(&folder, "remove tiny");
    assert!(fs::read(folder.join(&blob)).unwrap() == demo_file(MODEL));
}

#[test]
fn shared_components_are_fetched_once_and_removed_with_their_last_user() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    hub.succeed(&folder, "install tiny:copy");
    hub.succeed(&folder, "install tiny");
    assert_eq!(hub.ranges(VAE), ["all"]);
    hub.refuse(
        &folder,
        "generate star",
        "tiny, tiny:copy; choose one with --model",
    );
    assert!(
        hub.succeed(&folder, "starters")
            .stdout
            .lines()
            .next()
            .unwrap()
            .ends_with("a toy (installed)")
    );

    hub.succeed(&folder, "remove tiny:copy");
    assert_installed(&folder);
    assert_eq!(
        folder.succeed("list --json").json_lines()[0][0]["name"],
        "tiny"
    );
    hub.refuse(&folder, "remove tiny:copy", "tiny:copy is not installed");
    hub.succeed(&folder, "remove tiny");
    assert!(folder.list(".store/components").is_empty());
}

#[cfg(unix)]
#[test]
fn removal_stays_inside_the_store() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    hub.succeed(&folder, "install tiny");
    let record = fs::read_to_string(folder.join(".store/installed/tiny.json")).unwrap();
    folder.write(
        ".store/installed/tiny.json",
        record.replace(VAE, "../../../../../starters.json"),
    );
    hub.refuse(&folder, "remove tiny", "this record is damaged");

    folder.write(".store/installed/tiny.json", record);
    fs::rename(
        folder.join(".store/components/toy/parts"),
        folder.join("outside"),
    )
    .unwrap();
    std::os::unix::fs::symlink(
        folder.join("outside"),
        folder.join(".store/components/toy/parts"),
    )
    .unwrap();
    hub.succeed(&folder, "remove tiny");
    assert_eq!(folder.list(&format!("outside/{COMMIT}")), [ENCODER, VAE]);
}
