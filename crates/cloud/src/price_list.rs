//! Google's list prices, from the Cloud Billing catalog. It sells cores and memory by series, and not machine types.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::inquiry::{Api, Inquiry, InquiryError};

const COMPUTE_ENGINE: &str = "services/6F81-5844-456A";
/// A page of the default 5,000 would take more memory than a micro VM can spare.
const PAGE_SIZE: u32 = 1000;
const MOST_PAGES: usize = 500;
/// Words of a description that do not tell one series' cores from another's.
const FILLERS: [&str; 6] = ["spot", "preemptible", "amd", "arm", "predefined", "instance"];

/// For an hour, by region, whether it is Spot, and what is sold, as in `n2 custom core`.
#[derive(Default)]
pub struct PriceList(BTreeMap<(String, bool, String), f64>);

impl PriceList {
    /// `currency` is a code of ISO 4217.
    pub async fn fetch(inquiry: &Inquiry, currency: &str, regions: &BTreeSet<&str>) -> Result<Self, InquiryError> {
        let (mut list, mut token) = (Self::default(), String::new());
        for _ in 0..MOST_PAGES {
            let query = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs([("currencyCode", currency), ("pageSize", &PAGE_SIZE.to_string()), ("pageToken", &token)])
                .finish();
            let page = inquiry.get_afresh(Api::Billing, &format!("{COMPUTE_ENGINE}/skus?{query}")).await?;
            page["skus"].as_array().into_iter().flatten().for_each(|sku| _ = list.add(sku, regions));
            token = page["nextPageToken"].as_str().unwrap_or_default().into();
            if token.is_empty() {
                return Ok(list);
            }
        }
        Err(InquiryError::Unanswered(format!("the catalog does not end after {MOST_PAGES} pages")))
    }

    /// `None` if the catalog has nothing under the series' name. GPUs and local SSDs are not in the price.
    pub fn hourly(&self, region: &str, machine_type: &str, spot: bool, cores: f64, memory_gib: f64) -> Option<f64> {
        let price = |what: &str| self.0.get(&(region.into(), spot, what.into())).copied();
        let series = match machine_type.split('-').collect::<Vec<_>>()[..] {
            ["f1", "micro"] => return price("micro with burstable cpu"),
            ["g1", "small"] => return price("small with 1 vcpu"),
            // Memory beyond a series' usual has a price of its own.
            [.., "ext"] => return None,
            ["c2", ..] => "compute optimized".into(),
            ["custom", ..] | ["n1", "custom", ..] => "custom".into(),
            [series, "custom", ..] => format!("{series} custom"),
            [series, ..] => series.into(),
            [] => return None,
        };
        Some(cores * price(&format!("{series} core"))? + memory_gib * price(&format!("{series} ram"))?)
    }

    fn add(&mut self, sku: &Value, regions: &BTreeSet<&str>) -> Option<()> {
        let spot = match sku["category"]["usageType"].as_str()? {
            "OnDemand" => false,
            "Preemptible" => true,
            _ => return None,
        };
        let what = sku["description"].as_str()?.split_once(" running in ")?.0.to_lowercase();
        let what = Vec::from_iter(what.split(' ').filter(|word| !FILLERS.contains(word))).join(" ");
        let expression = &sku["pricingInfo"].as_array()?.last()?["pricingExpression"];
        if !matches!(expression["usageUnit"].as_str(), Some("h" | "GiBy.h" | "GBy.h")) {
            return None;
        }
        // The first tier may be a free one. A zero is left out, and a 64-bit number is text.
        let money = &expression["tieredRates"].as_array()?.last()?["unitPrice"];
        let units: f64 = money["units"].as_str().map_or(Some(0.0), |units| units.parse().ok())?;
        let price = Some(units + money["nanos"].as_f64().unwrap_or(0.0) / 1e9).filter(|price| *price > 0.0)?;
        for region in
            sku["serviceRegions"].as_array()?.iter().filter_map(Value::as_str).filter(|it| regions.contains(it))
        {
            self.0.insert((region.into(), spot, what.clone()), price);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_machine_type_costs_its_own_series_cores_and_memory() {
        let mut list = PriceList::default();
        for (what, usage, units) in [
            ("N2 Instance Core", "OnDemand", 100),
            ("N2 Instance Ram", "OnDemand", 1),
            ("N2 Instance Core", "Commit1Yr", 7),
            ("N2 Sole Tenancy Instance Core", "OnDemand", 7),
            ("N2 Custom Extended Instance Ram", "OnDemand", 7),
            ("N2 Custom Instance Core", "OnDemand", 200),
            ("N2 Custom Instance Ram", "OnDemand", 2),
            ("Spot Preemptible N2D AMD Instance Core", "Preemptible", 300),
            ("Spot Preemptible N2D AMD Instance Ram", "Preemptible", 3),
            ("N1 Predefined Instance Core", "OnDemand", 400),
            ("N1 Predefined Instance Ram", "OnDemand", 4),
            ("Compute optimized Core", "OnDemand", 500),
            ("Compute optimized Ram", "OnDemand", 5),
            ("Micro Instance with burstable CPU", "OnDemand", 6),
        ] {
            let rates = json!([{ "unitPrice": {} }, { "unitPrice": { "units": units.to_string() } }]);
            let sku = json!({
                "description": format!("{what} running in Finland"),
                "category": { "usageType": usage },
                "serviceRegions": ["europe-north1"],
                "pricingInfo": [{ "pricingExpression": { "usageUnit": "h", "tieredRates": rates } }],
            });
            list.add(&sku, &["europe-north1"].into());
        }
        for (name, spot, price) in [
            ("n2-standard-2", false, Some(208.0)),
            ("n2-standard-2", true, None),
            ("n2-custom-2-8192", false, Some(416.0)),
            ("n2-custom-2-8192-ext", false, None),
            ("n2d-standard-2", true, Some(624.0)),
            ("n1-standard-2", false, Some(832.0)),
            ("c2-standard-2", false, Some(1040.0)),
            ("f1-micro", false, Some(6.0)),
        ] {
            assert_eq!(list.hourly("europe-north1", name, spot, 2.0, 8.0), price, "{name}");
        }
        assert_eq!(list.hourly("us-east1", "n2-standard-2", false, 2.0, 8.0), None);
    }
}
