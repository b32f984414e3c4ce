//! Downloads from a hub that misbehaves, and what is sent to whom.

use crate::mock_hub::{COMMIT, Fault, MODEL, MockHub, VAE, demo_file, manifest, sha256};
use crate::store::{assert_installed, stored};
use crate::support::{Folder, Outcome};

#[test]
fn cuts_stalls_rate_limits_and_ignored_ranges_are_overcome() {
    let faults = [
        Fault::Cut(500),
        Fault::Status(429),
        Fault::Status(503),
        Fault::Stall(700),
        Fault::IgnoreRange,
    ];
    let hub = MockHub::new(faults);
    let folder = Folder::new();
    let outcome = Outcome::of(
        hub.command(&folder, "install tiny")
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "3"),
    );
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    assert_eq!(
        hub.ranges(MODEL),
        [
            "all",
            "bytes=500-",
            "bytes=500-",
            "bytes=500-",
            "bytes=1200-"
        ]
    );
    assert_installed(&folder);
}

#[test]
fn final_failures_say_what_to_do_and_install_nothing() {
    let cases = [
        (vec![Fault::Status(403)], "/toy/model and set HF_TOKEN"),
        (vec![Fault::Status(404)], "renamed or withdrawn"),
        (
            vec![Fault::Status(429); 6],
            "429 Too Many Requests; check the connection",
        ),
        (
            vec![Fault::Redirect(String::new()); 11],
            "redirected more than 10 times",
        ),
        (vec![Fault::WrongBytes], "the file's hash is"),
    ];
    let folder = Folder::new();
    for (faults, message) in cases {
        MockHub::new(faults).refuse(&folder, "install tiny", message);
        assert!(!stored(&folder, "model", MODEL).exists());
    }
    assert!(!stored(&folder, "model", &format!("{MODEL}.part")).exists());

    // The VAE's hash comes from the hub.
    let hub = MockHub::new([Fault::IgnoreRange, Fault::WrongBytes]);
    hub.refuse(
        &folder,
        "install tiny --components",
        &format!("not {}", sha256(&demo_file(VAE))),
    );
    hub.state()
        .files
        .insert(MODEL.into(), b"<html>".to_vec().into());
    hub.refuse(
        &folder,
        "install tiny",
        "offers 6 bytes in place of the file's 3539136",
    );
}

#[test]
fn a_damaged_partial_file_is_downloaded_afresh() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    folder.write(
        &format!(".store/components/toy/model/{COMMIT}/{MODEL}.part"),
        "damage",
    );
    hub.succeed(&folder, "install tiny");
    assert_eq!(hub.ranges(MODEL), ["bytes=6-", "all"]);
    assert_installed(&folder);
}

#[test]
fn a_sign_in_page_in_place_of_the_file_costs_nothing_that_has_arrived() {
    let hub = MockHub::new([Fault::IgnoreRange]);
    let folder = Folder::new();
    folder.write(
        &format!(".store/components/toy/model/{COMMIT}/{MODEL}.part"),
        &demo_file(MODEL)[..1000],
    );
    let model = hub
        .state()
        .files
        .insert(MODEL.into(), b"<html>".to_vec().into())
        .unwrap();
    hub.refuse(&folder, "install tiny", "sign in to the network");
    hub.state().files.insert(MODEL.into(), model);
    hub.succeed(&folder, "install tiny");
    assert_eq!(hub.ranges(MODEL), ["bytes=1000-", "bytes=1000-"]);
    assert_installed(&folder);
}

#[test]
fn free_space_is_checked_before_any_download() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let mut manifest = manifest();
    manifest["files"]["encoder"]["size"] = (1u64 << 60).into();
    folder.write("starters.json", manifest.to_string());
    hub.refuse(
        &folder,
        "install tiny",
        "set GGDIT_HOME to a folder on another disk",
    );
    assert!(hub.ranges(MODEL).is_empty());
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let storage = MockHub::new([]);
    let hub = MockHub::new([
        Fault::Redirect(String::new()),
        Fault::Redirect(storage.origin.clone()),
    ]);
    let folder = Folder::new();
    assert_eq!(
        Outcome::of(
            hub.command(&folder, "install tiny")
                .env("HF_TOKEN", "hf_test")
        )
        .code,
        Some(0)
    );
    let elsewhere = format!("probe {}/toy/model/resolve/main/{MODEL}", storage.origin);
    assert_eq!(
        Outcome::of(hub.command(&folder, &elsewhere).env("HF_TOKEN", "hf_test")).code,
        Some(0)
    );
    assert!(
        hub.state()
            .seen
            .iter()
            .all(|seen| seen.headers["authorization"] == "Bearer hf_test")
    );
    let tokens: Vec<_> = storage
        .state()
        .seen
        .iter()
        .map(|seen| seen.headers.contains_key("authorization"))
        .collect();
    assert_eq!(tokens, [false, false]);
    assert_installed(&folder);
}

#[test]
fn a_proxy_is_used() {
    let hub = MockHub::new([]);
    let proxy = MockHub::new([]);
    let folder = Folder::new();
    let outcome = Outcome::of(
        hub.command(&folder, "install tiny")
            .env("HTTP_PROXY", &proxy.origin),
    );
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    assert!(hub.state().seen.is_empty() && proxy.ranges(MODEL) == ["all"]);
}
