//! Files that are judged by their headers on the hub, with no download.

use std::fs;

use serde_json::json;

use crate::mock_hub::{COMMIT, ENCODER, Fault, MODEL, MockHub, VAE, demo_file, manifest};
use crate::support::Folder;

#[test]
fn an_address_is_probed_by_its_header_alone() {
    let hub = MockHub::new([Fault::Cut(100)]);
    let folder = Folder::new();
    for address in [
        format!("hf://toy/model/{MODEL}"),
        format!("{}/toy/model/blob/main/{MODEL}", hub.origin),
        "tiny".into(),
    ] {
        let report = &hub
            .succeed(&folder, &format!("probe {address} --json"))
            .json_lines()[0];
        assert_eq!(
            (&report["family"], &report["loads"]),
            (&"ernie-image".into(), &true.into())
        );
    }
    assert_eq!(
        hub.ranges(MODEL),
        [
            "bytes=0-131071",
            "bytes=100-131071",
            "bytes=0-131071",
            "bytes=0-131071"
        ]
    );

    hub.state().faults.push_back(Fault::IgnoreRange);
    assert!(
        hub.succeed(&folder, &format!("inspect hf://toy/parts@v1/{VAE}"))
            .stdout
            .contains("bn.running_mean")
    );
    hub.state()
        .files
        .insert("page.gguf".into(), b"<!doctype html>".to_vec().into());
    hub.refuse(&folder, "probe hf://toy/model/page.gguf", "a web page");
    hub.refuse(&folder, "probe hf://toy/model", "give a file");
}

#[test]
fn a_long_remote_header_and_remote_shards_are_followed() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let header = format!(
        r#"{{"w":{{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}}}{}"#,
        " ".repeat(300_000)
    );
    let shard = [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        &[0],
    ]
    .concat();
    let index =
        format!(r#"{{"weight_map": {{"w": "long.safetensors", "bn.running_mean": "{VAE}"}}}}"#);
    hub.state().files.extend([
        ("long.safetensors".into(), shard.into()),
        ("index.json".into(), index.into_bytes().into()),
    ]);
    let listing = hub
        .succeed(&folder, "inspect hf://toy/parts/index.json")
        .stdout;
    assert!(
        listing.contains("bn.running_var") && listing.contains(" w\n"),
        "{listing}"
    );
    assert_eq!(hub.ranges("long.safetensors").len(), 2);
}

#[test]
fn verify_headers_checks_sizes_defaults_and_geometry() {
    let hub = MockHub::new([]);
    hub.state()
        .files
        .insert("turbo.gguf".into(), demo_file(MODEL).into());
    let check = |any_geometry, change: fn(&mut serde_json::Value)| {
        let mut manifest = manifest();
        manifest["files"]["model"]["file"] = "turbo.gguf".into();
        change(&mut manifest);
        let checker = xtask::verify_headers::Checker {
            hub: ggdit::store::Hub::new(&hub.origin),
            any_geometry,
        };
        let outcomes = checker.target(
            "tiny",
            &ggdit::store::Catalogue::parse(&manifest.to_string()).unwrap(),
        );
        assert_eq!(outcomes.len(), 3);
        outcomes
            .into_iter()
            .filter_map(|(_, outcome)| Some(outcome.err()?.to_string()))
            .collect::<String>()
    };
    assert_eq!(check(true, |_| {}), "");
    assert!(check(false, |_| {}).contains("not a published geometry"));
    assert!(
        check(true, |manifest| manifest["files"]["encoder"]["size"] =
            5.into())
        .contains("the manifest says 5")
    );
    assert!(
        check(true, |manifest| manifest["starters"][0]["variant"] =
            "base".into())
        .contains("turbo, not of base")
    );
    assert!(
        check(true, |manifest| manifest["files"]["vae"]["file"] =
            ENCODER.into())
        .contains("needs a FLUX.2 VAE")
    );
    assert!(
        check(true, |manifest| manifest["files"]["vae"]["file"] =
            "gone".into())
        .contains("404")
    );
}

#[test]
fn verify_headers_binds_a_controlnet_to_its_transformer() {
    let hub = MockHub::new([]);
    let folder = Folder::new();
    let mut manifest = manifest();
    let model = xtask::fixtures::write("z-image", &folder.join(""))
        .unwrap()
        .transformer;
    let mut controlnet = fs::read(
        xtask::fixtures::write_controlnets(&folder.join(""))
            .unwrap()
            .remove(2),
    )
    .unwrap();
    hub.state()
        .files
        .insert("turbo.gguf".into(), fs::read(model).unwrap().into());
    for (id, role, file) in [
        ("model", "transformer", "turbo.gguf"),
        ("control", "controlnet", "control"),
    ] {
        manifest["files"][id] =
            json!({ "role": role, "repository": "toy/z", "commit": COMMIT, "file": file });
    }
    manifest["starters"][0]["family"] = "z-image".into();
    manifest["starters"][0]["components"] = json!(["model", "control"]);
    let check = |controlnet: &[u8]| {
        hub.state()
            .files
            .insert("control".into(), controlnet.to_vec().into());
        let checker = xtask::verify_headers::Checker {
            hub: ggdit::store::Hub::new(&hub.origin),
            any_geometry: true,
        };
        let outcomes = checker.target(
            "tiny",
            &ggdit::store::Catalogue::parse(&manifest.to_string()).unwrap(),
        );
        outcomes
            .into_iter()
            .filter_map(|(_, outcome)| Some(outcome.err()?.to_string()))
            .collect::<String>()
    };
    assert_eq!(check(&controlnet), "");
    let name = controlnet
        .windows(15)
        .position(|bytes| bytes == b"after_proj.bias")
        .unwrap();
    controlnet[name] = b'o';
    assert!(
        check(&controlnet).contains("fter_proj.bias"),
        "{}",
        check(&controlnet)
    );
}
