#include "bucket/xml.h"

#include <libxml/parser.h>
#include <pthread.h>
#include <string.h>

static json_t *convert_elements(xmlNode *element) {
    json_t *object = json_object();
    for (; element; element = xmlNextElementSibling(element)) {
        const char *name = (const char *)element->name;
        xmlNode *first = xmlFirstElementChild(element);
        xmlChar *text = first ? NULL : xmlNodeGetContent(element);
        if (!json_object_get(object, name))
            json_object_set_new(object, name, json_array());
        json_array_append_new(json_object_get(object, name),
                              first ? convert_elements(first)
                                    : json_text(text ? (char *)text : ""));
        xmlFree(text);
    }
    return object;
}

json_t *xml_parse(const char *text, int64_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, xmlInitParser);
    /* S3 keeps a slow request alive with spaces, which XML does not allow before its declaration.
     */
    size_t blank = strspn(text, " \r\n");
    xmlDoc *document = xmlReadMemory(text + blank, (int)((size_t)bytes - blank), NULL, NULL,
                                     XML_PARSE_NONET | XML_PARSE_NOERROR | XML_PARSE_NOWARNING);
    json_t *tree =
        document && !document->intSubset ? convert_elements(xmlDocGetRootElement(document)) : NULL;
    xmlFreeDoc(document);
    return tree;
}

const json_t *xml_child(const json_t *element, const char *name) {
    return json_array_get(json_object_get(element, name), 0);
}

const char *xml_text(const json_t *element, const char *name) {
    const char *text = json_string_value(xml_child(element, name));
    return text ? text : "";
}
