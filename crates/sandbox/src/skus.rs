//! Compute Engine's part of the Cloud Billing catalog, with made-up prices. Spot costs a quarter, and a euro two dollars.

use std::collections::BTreeMap;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::rights::refusal;

/// Google may give fewer than are asked for.
const PAGE: usize = 7;
const SERIES: [&str; 4] = ["E2", "N1 Predefined", "N2", "N2D AMD"];
/// With their prices in percent of the first.
const PLACES: [(&str, &str, u64); 3] =
    [("Finland", "europe-north1", 100), ("Netherlands", "europe-west4", 150), ("Americas", "us-central1", 100)];
/// With the unit, and its price in billionths of a dollar.
const PARTS: [(&str, &str, u64); 2] = [("Core", "h", 40_000_000), ("Ram", "GiBy.h", 4_000_000)];
const USES: [(&str, &str, u64); 2] = [("", "OnDemand", 100), ("Spot Preemptible ", "Preemptible", 25)];

pub(crate) fn page(query: &str) -> Response {
    let query: BTreeMap<_, _> =
        url::form_urlencoded::parse(query.as_bytes()).filter(|(_, it)| !it.is_empty()).collect();
    let currency = query.get("currencyCode").map_or("USD", |code| code);
    let first = query.get("pageToken").map_or(Some(0), |token| token.strip_prefix("page+/")?.parse().ok());
    let (Some(first), "USD" | "EUR") = (first, currency) else {
        return refusal(StatusCode::BAD_REQUEST, "INVALID_ARGUMENT", "Request contains an invalid argument.");
    };
    let (all, next): (_, usize) = (all(currency), first + PAGE);
    let token = if next < all.len() { format!("page+/{next}") } else { String::new() };
    Json(json!({ "skus": Value::from_iter(all.into_iter().skip(first).take(PAGE)), "nextPageToken": token }))
        .into_response()
}

fn all(currency: &str) -> Vec<Value> {
    let mut skus = Vec::new();
    for (series, (place, region, of_place)) in SERIES.into_iter().flat_map(|it| PLACES.map(|place| (it, place))) {
        for ((part, unit, nanos), (prefix, usage, of_use)) in PARTS.into_iter().flat_map(|it| USES.map(|how| (it, how)))
        {
            let nanos = nanos * of_place * of_use / 10_000 / if currency == "EUR" { 2 } else { 1 };
            let rate = json!({ "startUsageAmount": 0, "unitPrice": { "currencyCode": currency, "units": "0", "nanos": nanos } });
            skus.push(json!({
                "description": format!("{prefix}{series} Instance {part} running in {place}"),
                "category": { "serviceDisplayName": "Compute Engine", "resourceFamily": "Compute", "usageType": usage },
                "serviceRegions": [region],
                "pricingInfo": [{ "pricingExpression": { "usageUnit": unit, "tieredRates": [rate] } }],
            }));
        }
    }
    skus
}
