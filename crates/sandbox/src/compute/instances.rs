//! The `instances.*` calls.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Power, Project, Shared, Vm,
    api::Request,
    failures::Failure,
    lifecycle::{self, Ending, Operation},
    resources, rules,
};

const FULL_PAGE_SIZE: usize = 500;
/// Far below Google's, so that every caller meets paging.
const PAGE_SIZE: usize = 3;
const ATTRIBUTE_QUERIES_A_MINUTE: usize = 10;

pub(super) fn insert(shared: &Arc<Shared>, request: &Request<'_>) -> Result<Value, Failure> {
    let mut project = shared.project();
    let request_id = request.parameter("requestId");
    if let Some(&earlier) = request_id.and_then(|id| project.requests.get(id)) {
        return Ok(project.operations[earlier].resource.clone());
    }
    let mut body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    if let Some(path) = request.parameter("sourceInstanceTemplate") {
        body = resources::from_template(&project.conditions, path, request.zone, body)?;
    }
    let well_formed = match request_id.is_none_or(|id| Uuid::parse_str(id).is_ok_and(|id| !id.is_nil())) {
        true => rules::check_form(&body, request.zone),
        false => Err(Failure::invalid("Invalid value for field 'requestId'.")),
    };
    well_formed.inspect_err(|failure| project.complaints.push(failure.message.clone()))?;
    let index = project.vms.len();
    let mut vm = Vm::new(index, request.project, request.zone, body, shared.machines.address(index));
    vm.image = resources::image_behind(&project.conditions, &vm.image).into();
    rules::check_references(&vm, &project.conditions)?;
    if project.existing().any(|other| (&other.project, &other.zone, &other.name) == (&vm.project, &vm.zone, &vm.name)) {
        return Err(Failure::new(
            StatusCode::CONFLICT,
            "alreadyExists",
            format!("The resource '{}' already exists", vm.name),
        ));
    }
    rules::check_address(&vm, &project)?;
    let operation = Operation::begin(&mut project, "insert", &vm);
    project.requests.extend(request_id.map(|id| (id.into(), operation)));
    let accepted = project.operations[operation].resource.clone();
    match rules::check_supply(&vm, &project) {
        Err(failure) => project.operations[operation].finish(Some(&failure)),
        Ok(()) => {
            lifecycle::boot(shared, &vm, project.conditions.boot_time, operation);
            project.vms.push(vm);
            let powered = project.existing().filter(|vm| vm.power <= Power::Running).count();
            project.most_vms = project.most_vms.max(powered);
        }
    }
    Ok(accepted)
}

pub(super) fn get(project: &Project, request: &Request<'_>) -> Result<Value, Failure> {
    find(project, request).map(Vm::resource)
}

pub(super) fn end(shared: &Arc<Shared>, request: &Request<'_>, ending: Ending) -> Result<Value, Failure> {
    let mut project = shared.project();
    let vm = find(&project, request)?.clone();
    if vm.power == Power::Staging {
        return Err(not_ready(&vm));
    }
    let operation = Operation::begin(&mut project, if ending == Ending::Stop { "stop" } else { "delete" }, &vm);
    let accepted = project.operations[operation].resource.clone();
    drop(project);
    lifecycle::end(shared, vm.index, ending, Some(operation));
    Ok(accepted)
}

pub(super) fn list(project: &Project, request: &Request<'_>) -> Result<Value, Failure> {
    let terms = request.filter().into_iter().flatten();
    let labels: Option<Vec<_>> = terms.map(|(field, value)| Some((field.strip_prefix("labels.")?, value))).collect();
    let labels = labels.ok_or_else(|| Failure::invalid("Invalid list filter expression."))?;
    let first = request.parameter("pageToken").and_then(|token| token.parse().ok()).unwrap_or(0);
    let has_labels = |vm: &Vm| labels.iter().all(|(key, value)| vm.body["labels"][key] == *value);
    let mut matching =
        project.existing().filter(|vm| vm.index >= first && vm.project == request.project && has_labels(vm));
    let mut zones = BTreeMap::<_, Vec<_>>::new();
    let page_size = if project.conditions.full_pages { FULL_PAGE_SIZE } else { PAGE_SIZE };
    for vm in matching.by_ref().take(page_size) {
        zones.entry(format!("zones/{}", vm.zone)).or_default().push(vm.resource());
    }
    let mut page = json!({ "items": { "zones/empty-zone1-a": { "warning": { "code": "NO_RESULTS_ON_PAGE" } } } });
    zones.into_iter().for_each(|(zone, instances)| page["items"][zone] = json!({ "instances": instances }));
    if let Some(next) = matching.next() {
        page["nextPageToken"] = json!(next.index.to_string());
    }
    Ok(page)
}

pub(super) fn guest_attributes(project: &mut Project, request: &Request<'_>) -> Result<Value, Failure> {
    let index = find(project, request)?.index;
    if !project.has_guest_attributes(index) {
        return Err(Failure::invalid("Guest attributes are disabled for this instance."));
    }
    let vm = &mut project.vms[index];
    vm.attribute_queries.retain(|at| at.elapsed() < Duration::from_secs(60));
    if vm.attribute_queries.len() >= ATTRIBUTE_QUERIES_A_MINUTE {
        return Err(Failure::rate_limited());
    }
    vm.attribute_queries.push(Instant::now());
    let path = request.parameter("queryPath").unwrap_or_default();
    let entries = vm.guest_attributes.iter().filter(|(name, _)| name.starts_with(path));
    let entry = |(name, value): (&String, _)| {
        name.split_once('/').map(|(namespace, key)| json!({ "namespace": namespace, "key": key, "value": value }))
    };
    match entries.filter_map(entry).collect::<Vec<_>>() {
        items if items.is_empty() => Err(Failure::not_found(path)),
        items => Ok(json!({ "queryPath": path, "queryValue": { "items": items } })),
    }
}

pub(super) fn serial_port(project: &Project, request: &Request<'_>) -> Result<Value, Failure> {
    match find(project, request)? {
        vm if vm.power != Power::Running => Err(not_ready(vm)),
        vm => Ok(json!({ "contents": vm.console, "start": "0", "next": vm.console.len().to_string() })),
    }
}

fn find<'a>(project: &'a Project, request: &Request<'_>) -> Result<&'a Vm, Failure> {
    let is_meant = |vm: &&Vm| vm.project == request.project && vm.zone == request.zone && vm.name == request.name;
    project.existing().find(is_meant).ok_or_else(|| Failure::not_found(request.name))
}

fn not_ready(vm: &Vm) -> Failure {
    Failure::new(StatusCode::BAD_REQUEST, "resourceNotReady", format!("The resource '{}' is not ready", vm.name))
}
